"""What release 0.1.0 promised and stored. That release's own code wrote the files in 0.1.0/."""

import inspect
import tarfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
import yaml

from megatron_nvfp4.cli import app, main
from megatron_nvfp4.sync import export_checkpoint
from tests.support.runs import metrics_in
from tests.sync.cases import as_bytes, assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

RELEASE = Path(__file__).with_name("0.1.0")
PROMISES = yaml.safe_load((RELEASE / "promises.yaml").read_text())
# The release's own third step, when it resumed this run.
THIRD_STEP = {"step": 3, "reward": 0.325, "response_tokens": 80, "grad_norm": 0.97767}


@pytest.mark.parametrize("module", PROMISES["modules"])
def test_every_name_is_where_it_was_and_takes_the_same_arguments(module):
    for name, before in PROMISES["modules"][module].items():
        found = getattr(import_module(module), name)
        if before is None:
            continue
        now = inspect.signature(found).parameters
        assert set(before) <= set(now), name
        by_position = [key for key in now if now[key].kind is not inspect.Parameter.KEYWORD_ONLY]
        assert by_position[: len(before)] == before[: len(by_position)], name
        added = [now[key] for key in now.keys() - set(before)]
        assert all(argument.default is not argument.empty for argument in added), name


def test_every_command_keeps_its_options():
    commands = typer.main.get_command(app).commands
    for name, options in PROMISES["commands"].items():
        known = {option for one in commands[name].params for option in one.opts + one.secondary_opts}
        assert set(options) <= known, name


def test_modules_that_stored_files_name_still_exist():
    for name in ("megatron_nvfp4.launch.node", "megatron_nvfp4.hosts.nemo_rl"):
        assert find_spec(name)


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def succeeds(*words):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([str(word) for word in words])


def test_its_run_resumes(stored):
    run, model = stored / "run", stored / "config.json"
    before = metrics_in(run)
    succeeds("train", run / "run.yaml", "--out", run, "--resume", "--model", model, "--set", "steps=3")
    *earlier, third = metrics_in(run)
    assert earlier == before and len(before) == 2
    assert {key: third[key] for key in THIRD_STEP} == pytest.approx(THIRD_STEP, rel=0.02)


def test_its_export_passes_the_audit_and_is_what_its_run_exports_today(stored):
    export = stored / "export"
    succeeds("audit", "--model", export, "--checkpoint", export, "--recipe", "nvfp4-rl", "--thorough")
    export_checkpoint(stored / "run", stored / "today")
    assert_same(as_bytes(tensors_in(stored / "today")), as_bytes(tensors_in(export)))
