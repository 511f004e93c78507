"""The package as others get it: in a clean environment, outside the checkout, run from an empty folder."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from statistics import fmean
from zipfile import ZipFile

import pytest

from megatron_nvfp4.targets.engine import ENGINE_NCCL
from tests.interop.environments import ROOT, UV, sglang_python
from tests.interop.sglang_server import KEY, SGLangServer

pytestmark = pytest.mark.interop

TRAINING_ONLY = ("torch", "megatron-core", "transformers", "numba", "matplotlib", "math-verify")
BUNDLED = ("recipes", "configs", "launchers")
PLUGIN_ORIGINS = """
import importlib.metadata, megatron_nvfp4
[point] = importlib.metadata.entry_points(group="sglang.srt.plugins", name="megatron_nvfp4")
print(point.dist.locate_file(""), megatron_nvfp4.__file__, sep="\\n")
"""


def run(folder, *command, **variables):
    # Nothing may lead back to the checkout or to the environment that runs the tests.
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= {"HF_HUB_OFFLINE": "1", "PATH": env["PATH"].replace(str(UV.parent), os.devnull)} | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Installation:
    def __init__(self, folder):
        self.venv, self.work = folder / "venv", folder / "work"
        self.work.mkdir()
        run(folder, UV, "venv", "--python", sys.executable, self.venv)
        [self.site] = self.venv.glob("lib/*/site-packages")

    def install(self, *arguments):
        run(self.work, UV, "pip", "install", "--python", self.venv, *arguments)

    def command(self, *arguments):
        program = self.venv / "bin" / "megatron-nvfp4"
        return run(self.work, program, *arguments, MEGATRON_NVFP4_ENGINE_KEY=KEY)

    def move_to(self, name):
        self.work = self.work.with_name(name)
        self.work.mkdir()

    def metrics(self):
        return [json.loads(line) for line in (self.work / "run" / "metrics.jsonl").read_text().splitlines()]


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def assert_plans_and_launches(installed):
    model = installed.site / "megatron_nvfp4/_bundled/configs/models/qwen3-30b-a3b.json"
    plan = json.loads(installed.command("plan", "nvfp4-rl", "--model", model, "--json"))
    formats = [layer["modules"]["routed_experts.fc1"] for layer in plan["layers"]]
    assert formats == ["nvfp4"] * 40 + ["bf16"] * 8
    scripts = installed.command("launch", "qwen3-30b-a3b", "--cluster", "slurm", "--dry-run")
    assert "#SBATCH --nodes=4" in scripts and "--recipe nvfp4-rl" in scripts
    assert str(ROOT) not in scripts and not list(installed.work.iterdir())


def assert_runs_the_demo(installed, whole):
    short = () if whole else ("--set", "steps=2", "--set", "sorting.warmup_steps=2")
    installed.command("train", "--recipe", "nvfp4-rl", "--out", "run", *short)
    lines = installed.metrics()
    assert [line["weight_version"] for line in lines] == list(range(1, 41 if whole else 3))
    rewards = [line["reward"] for line in lines]
    assert not whole or fmean(rewards[-8:]) > fmean(rewards[:8]) + 0.15


def assert_serves(installed, wheel):
    """The tutorial's steps: export the run, serve it with the plugin, and go on with that sampler."""
    installed.command("export", "run", "policy")
    # The tests' SGLang has the checkout installed, so the wheel goes in front of it.
    site = installed.work / "engine"
    run(
        installed.work,
        UV,
        "pip",
        "install",
        "--python",
        sglang_python(),
        "--no-deps",
        "--target",
        site,
        wheel,
    )
    origins = run(installed.work, sglang_python(), "-P", "-c", PLUGIN_ORIGINS, PYTHONPATH=str(site))
    assert [Path(line).is_relative_to(site) for line in origins.splitlines()] == [True, True]
    emit = "emit", "nvfp4-rl", "--model", "policy", "--for", "sglang", "--plugin", "--json"
    emitted = json.loads(installed.command(*emit))
    variables, before = emitted["env"] | {"PYTHONPATH": str(site)}, len(installed.metrics())
    with SGLangServer(installed.work / "policy", installed.work, *emitted["args"], **variables) as server:
        settings = [f"steps={before + 2}", "rollout.prompts_per_step=2", "bitwise=true"]
        settings += ["engine.kind=sglang", f"engine.urls=[{server.wait().url}]"]
        installed.command("train", "--resume", "--out", "run", *(f"--set={one}" for one in settings))
    served = installed.metrics()[before:]
    assert [(line["sync_check"], line["logprob_gap"]) for line in served] == [("digest", 0.0)] * 2


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """uv builds it from the source distribution, so a file that either leaves out is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run(folder, UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_claims_one_import_name_and_lacks_no_file(wheel):
    with ZipFile(wheel) as archive:
        paths = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    expected = {"megatron_nvfp4" / path for path in files_in(ROOT / "megatron_nvfp4")}
    expected |= {
        Path("megatron_nvfp4/_bundled", name, path) for name in BUNDLED for path in files_in(ROOT / name)
    }
    assert paths == expected


def test_a_submit_host_plans_and_launches_without_torch(wheel, tmp_path):
    """On the newest releases that the bounds allow."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["launch"]]
    installed = Installation(tmp_path)
    installed.install(*(line for line in wanted if re.match(r"[\w-]+", line)[0] not in TRAINING_ONLY))
    installed.install("--no-deps", wheel)
    assert not (installed.site / "torch").exists()
    assert_plans_and_launches(installed)


@pytest.mark.parametrize("whole_demo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_wheel_and_the_git_url_work_with_the_declared_dependencies_alone(whole_demo, wheel, tmp_path):
    """The lock only gives versions here: a package that pyproject.toml forgets is not installed."""
    # As docs/installation.md says, the engines' NCCL replaces the one that torch asks for.
    (tmp_path / "nccl.txt").write_text(f"nvidia-nccl-cu13=={ENGINE_NCCL}")
    locked = "--constraint", ROOT / "requirements.lock", "--override", tmp_path / "nccl.txt"
    installed = Installation(tmp_path)
    installed.install(*locked, f"megatron-nvfp4 @ {wheel.as_uri()}")
    assert_runs_the_demo(installed, whole_demo)
    assert_serves(installed, wheel)

    # The dependencies stay, which saves compiling them again.
    run(tmp_path, UV, "pip", "uninstall", "--python", installed.venv, "megatron-nvfp4")
    assert not list((installed.site / "megatron_nvfp4").rglob("*.py"))
    installed.install(*locked, f"megatron-nvfp4[launch] @ git+{ROOT.as_uri()}")
    installed.move_to("from-git")
    assert_plans_and_launches(installed)
    assert_runs_the_demo(installed, whole_demo)
