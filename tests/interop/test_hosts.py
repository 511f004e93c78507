"""The package beside the releases that miles, NeMo-RL and SGLang pin, and inside Megatron-Bridge."""

import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.interop.environments import HERE, ROOT, in_front, pinned_python, variables
from tests.interop.test_te import check, in_te_environment

pytestmark = pytest.mark.interop

MEGATRON_OF = {"miles_pins": "0.16", "nemo_rl_pins": "0.20"}
# The other cases of these files need `train`, its builders of latent and linear attention, or 0.21's flags.
CORE = [
    "tests/trainer/test_apply.py",
    "--deselect=tests/trainer/test_apply.py::test_every_conflict_names_a_real_field_and_flag",
    "--deselect=tests/trainer/test_apply.py::test_the_built_model_gets_the_plan_of_its_config",
    "tests/trainer/test_parallel.py::test_a_layout_agrees_with_one_rank[sequential_experts]",
    "tests/sync/test_weight_sync.py",
    "--deselect=tests/sync/test_weight_sync.py::test_a_lost_rank",
    "tests/sync/test_layouts.py::test_sync_and_both_exports_agree[tensor]",
    "tests/sync/test_layouts.py::test_sync_and_both_exports_agree[uneven_stages]",
    "tests/sync/test_differences.py::test_bytes_sent_is_what_the_disk_holds_and_follows_what_changed",
]
ONLY_ON = {
    "miles_pins": ["tests/interop/hosts/check_oldest_megatron.py"],
    "nemo_rl_pins": ["tests/trainer/test_hybrid.py"],
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
CHECKOUTS = {
    "miles": ("miles/backends", "megatron/training"),
    "nemo_rl": ("nemo_rl/models", "megatron/bridge", "megatron/core"),
}


def beside(pins):
    # The newer packages behind the pins offer pytest plugins that the pinned ones lack.
    return {"PYTHONPATH": in_front(pins), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


@pytest.mark.parametrize("lock", [*MEGATRON_OF, "verl_pins", "sglang", "bridge"])
def test_our_bounds_admit_a_host_s_pins(lock):
    lines = (HERE / f"{lock}.lock").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    if lock == "sglang":
        pins["flashinfer-python"] = "0.7.7"  # SGLang's pin, which its environment on a CPU leaves out
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = map(Requirement, project["dependencies"] + project["optional-dependencies"]["flashinfer"])
    admitted = {one.name: pins[one.name] in one.specifier for one in ours if one.name in pins}
    assert "transformers" in admitted and all(admitted.values()), admitted


@pytest.mark.parametrize("pins", MEGATRON_OF)
def test_the_core_tests_of_the_recipe_and_the_sync(pins):
    tests = ["-q", "--tb=short", "-m", "not gpu", *CORE, *ONLY_ON[pins]]
    script = (
        "import sys, pytest, megatron.core as core;"
        f"assert core.__version__.startswith('{MEGATRON_OF[pins]}.');"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, *tests]
    done = subprocess.run(command, cwd=ROOT, env=variables(**beside(pins)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("pins", ["miles_pins", pytest.param("nemo_rl_pins", marks=pytest.mark.slow)])
def test_the_te_back_end(pins):
    chosen = "spelt_out or present_weights or any_number or gradients_over or config_which"
    code, output = check("tests/interop/te/check_backend.py", "-k", chosen, **beside(pins))
    assert code == 0, output


@pytest.mark.slow
@pytest.mark.parametrize("pins", MEGATRON_OF)
def test_te_s_linears_split_over_two_ranks(pins):
    code, output = in_te_environment(*TORCHRUN, "-m", "tests.interop.te.two_ranks", **beside(pins))
    assert code == 0, output


def test_bridge_runs_the_example_and_saves_nothing_of_the_recipe():
    code, output = check("tests/interop/hosts/check_bridge.py", **beside("bridge"))
    assert code == 0, output


def check_framework(framework, engine, *before, chosen="", launcher=()):
    """`before` has the folders that come before its pinned packages."""
    pins = map(in_front, (f"{framework}_pins", "frameworks", "bridge"))
    path = os.pathsep.join([str(ROOT), *before, *pins])  # a checkout has a package `tests` too
    # The engine has its own pins, and needs the framework only for its worker.
    python = pinned_python(engine)
    own = sysconfig.get_path("purelib", vars={"base": python.parents[1]})
    settings = {"PYTHONPATH": path, "ENGINE_PYTHON": str(python), "ENGINE_PATH": os.pathsep.join([own, path])}
    settings = beside("bridge") | settings | {"HF_HUB_OFFLINE": "1"}
    code, output = check(
        f"tests/interop/hosts/check_{framework}.py", "-s", "-k", chosen, launcher=launcher, **settings
    )
    print(output)
    assert code == 0


@pytest.mark.hosts
@pytest.mark.parametrize("engine", [pytest.param("vllm-0.24.0", marks=pytest.mark.ci), "sglang-0.5.12"])
def test_verl(engine):
    check_framework("verl", engine, chosen=f"test_{engine.partition('-')[0]}")


@pytest.mark.hosts
def test_verl_on_two_ranks():
    check_framework("verl", "vllm-0.24.0", chosen="test_two_ranks", launcher=TORCHRUN)


@pytest.mark.hosts
@pytest.mark.parametrize(("framework", "engine"), [("miles", "sglang-0.5.16"), ("nemo_rl", "vllm-0.25.1")])
def test_a_framework_from_its_checkout(framework, engine):
    """Neither is on PyPI; docs/code-layout.md names the commits."""
    variable = f"MEGATRON_NVFP4_TEST_{framework.upper()}"
    folders = list(filter(None, os.environ.get(variable, "").split(os.pathsep)))
    missing = [name for name in CHECKOUTS[framework] if not any(Path(one, name).is_dir() for one in folders)]
    if missing:
        pytest.fail(
            f"{variable} lists no checkout that has {' or '.join(missing)}, so {framework} was not checked. "
            "docs/code-layout.md names the repositories and their commits.",
            pytrace=False,
        )
    check_framework(framework, engine, *(str(Path(one).resolve()) for one in folders))
