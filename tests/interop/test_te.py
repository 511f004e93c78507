"""Starts the checks in te/ under the interpreter that has the real TransformerEngine."""

import subprocess

import pytest
import torch

from megatron_nvfp4.trainer.checkpoint import load_state, save_state
from tests.interop.environments import ROOT, te_python, variables
from tests.support.models import config_of, layout, megatron_model

pytestmark = pytest.mark.interop

# TE reads these when it is imported. Each asks for the opposite of `nvfp4-rl`.
STRAY = {
    "NVTE_NVFP4_4OVER6": "weights",
    "NVTE_NVFP4_4OVER6_E4M3_USE_256": "none",
    "NVTE_NVFP4_4OVER6_ERR_MODE": "MAE",
    "NVTE_NVFP4_DISABLE_RHT": "0",
    "NVTE_NVFP4_DISABLE_2D_QUANTIZATION": "1",
    "NVTE_NVFP4_ROW_SCALED_ACTIVATION": "1",
    "NVTE_BACKWARD_OVERRIDE": "high_precision",
}


def in_te_environment(*arguments, **extra):
    env = variables(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", **extra)
    done = subprocess.run(
        [te_python(), *arguments], cwd=ROOT, env=env, capture_output=True, text=True, timeout=900
    )
    return done.returncode, done.stdout + done.stderr


def check(*arguments, launcher=(), **extra):
    return in_te_environment(
        *launcher, "-m", "pytest", "-q", "-o", "python_files=check_*.py", "--tb=short", *arguments, **extra
    )


def test_the_back_end_and_the_quantizer():
    code, output = check("tests/interop/te")
    assert code == 0, output
    assert "skipped" not in output


def test_stray_variables_change_nothing():
    code, output = check(
        "tests/interop/te/check_backend.py", "-k", "every_product or spelt_out or different", **STRAY
    )
    assert code == 0, output


def test_a_variable_that_te_cannot_read_is_refused_by_name():
    code, output = check("tests/interop/te/check_backend.py", "-k", "spelt_out", NVTE_NVFP4_4OVER6="true")
    assert code == 1
    assert "InputError: TransformerEngine refuses this environment: NVTE_NVFP4_4OVER6 must be" in output


def test_two_ranks_and_checkpoints_in_both_directions(tmp_path):
    for name in ("portable", "te"):
        (tmp_path / name).mkdir()
    with layout():
        [model], [expected] = (megatron_model(config_of("qwen2_moe", vocab_size=128)) for _ in range(2))
        save_state(tmp_path / "portable", model)
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            "2",
        ]
        code, output = in_te_environment(*torchrun, "-m", "tests.interop.te.two_ranks", tmp_path)
        assert code == 0, output
        for parameter in model.parameters():
            parameter.data.zero_()
        load_state(tmp_path / "te", model)
        assert all(map(torch.equal, model.parameters(), expected.parameters()))
