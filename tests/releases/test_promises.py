"""A program that follows the manual of a past release keeps working."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
import yaml

from megatron_nvfp4.cli import app

PROMISES = yaml.safe_load(Path(__file__).with_name("promises.yaml").read_text())


@pytest.mark.parametrize("module", PROMISES["modules"])
def test_every_name_is_where_the_manual_showed_it(module):
    assert not [name for name in PROMISES["modules"][module] if not hasattr(import_module(module), name)]


def test_every_command_keeps_its_options():
    commands = typer.main.get_command(app).commands
    for name, options in PROMISES["commands"].items():
        known = {option for one in commands[name].params for option in one.opts + one.secondary_opts}
        assert set(options) <= known, name


@pytest.mark.parametrize("name", ["launch.node", "hosts.nemo_rl", "serving.vllm.worker"])
def test_modules_that_written_scripts_name_still_exist(name):
    assert find_spec(f"megatron_nvfp4.{name}")
