"""The examples, run as their docstrings say. test_hosts.py runs with_bridge.py."""

import json
import re
import subprocess
import sys

import pytest

from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from tests.interop.environments import ROOT, UV, variables
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.models import save_model_of

pytestmark = pytest.mark.interop

EXAMPLES, MODELS = ROOT / "examples", ROOT / "configs" / "models"


def python(*arguments, **extra):
    env = variables(GLOO_SOCKET_IFNAME="lo", **extra)
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=900)


def output_of(*arguments, **extra):
    done = python(*arguments, **extra)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_recipe_finds_the_custom_rule_once_its_package_is_installed(tmp_path):
    recipe, model = EXAMPLES / "custom_rule" / "recipe.yaml", MODELS / "qwen3-30b-a3b.json"
    plan = ["-m", "megatron_nvfp4", "plan", recipe, "--model", model, "--json"]
    assert "no Python rule is named 'middle'" in " ".join(python(*plan).stderr.split())
    install = [UV, "pip", "install", "--python", sys.executable, "--no-build-isolation", "--target", tmp_path]
    subprocess.run([*install, recipe.parent], check=True)
    layers = json.loads(output_of(*plan, PYTHONPATH=f"{ROOT}:{tmp_path}"))["layers"]
    formats = [layer["modules"]["routed_experts.fc1"] for layer in layers]
    assert formats == ["nvfp4"] * 18 + ["bf16"] * 12 + ["nvfp4"] * 10 + ["bf16"] * 8


def test_a_loop_of_one_s_own_learns_from_a_real_server(tmp_path):
    weights = save_model_of(tmp_path / "weights", json.loads((MODELS / "tiny.json").read_text()))
    export = tmp_path / "export"
    export_checkpoint(weights, export, "nvfp4-rl")
    emit = ["-m", "megatron_nvfp4", "emit", "nvfp4-rl", "--model", export, "--for", "sglang", "--plugin"]
    settings = json.loads(output_of(*emit, "--json"))
    with SGLangServer(export, tmp_path, *settings["args"], **settings["env"]) as server:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        script = [EXAMPLES / "own_loop.py", export, server.url, "--steps", "12"]
        output = output_of(*torchrun, *script, **{KEY_VARIABLE: KEY})
    steps = re.findall(r"version (\d+)  check digest  reward (\S+)  logprob gap (\S+)", output)
    versions, rewards, gaps = ([float(value) for value in column] for column in zip(*steps, strict=True))
    assert versions == list(range(1, 13))
    assert rewards[0] < 0.7 < max(rewards)  # chance is 0.5, with a standard error of 0.04
    assert max(gaps) < 0.05
