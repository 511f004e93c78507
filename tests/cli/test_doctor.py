import json
import os
from dataclasses import replace

import pytest

from megatron_nvfp4.audit.variables import KNOWN
from megatron_nvfp4.cli import main
from megatron_nvfp4.study.doctor import cache, expert, quantizers
from megatron_nvfp4.study.doctor import preflight as doctor


@pytest.fixture
def run_doctor(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_WEIGHT_SHAPE", (128, 256))
    monkeypatch.setattr(doctor, "_ACTIVATION_SHAPE", (128, 256))
    for name in KNOWN:
        monkeypatch.delenv(name, raising=False)

    def run(recipe="nvfp4-rl", *options):
        with pytest.raises(SystemExit) as stop:
            main(["doctor", "--json", "--recipe", recipe, *options])
        checks = json.loads(capsys.readouterr().out)["checks"]
        return stop.value.code, {check["name"]: (check["status"], check["detail"]) for check in checks}

    return run


def named(checks, status):
    return {name for name in checks if checks[name][0] == status}


@pytest.mark.parametrize("recipe", ["nvfp4-rl", "nvfp4-w4a16", "nvfp4-naive", "mxfp8"])
def test_what_runs_passes_and_what_is_missing_is_not_run(recipe, run_doctor, monkeypatch):
    monkeypatch.setattr("megatron_nvfp4.study.doctor.check.find_spec", lambda package: None)
    code, checks = run_doctor(recipe)
    others = {name for name in checks if "TransformerEngine" in name or "FlashInfer" in name}
    assert (
        code == 0 and named(checks, "not run") == others and named(checks, "passed") == set(checks) - others
    )
    assert len(others) == (5 if recipe == "nvfp4-w4a16" else 9)


@pytest.mark.parametrize(
    ("fault", "failed", "reason"),
    [
        (None, None, None),
        ("bytes", "bytes", "rows differ"),
        ("values", "attention", "relative error"),
        ("decoding", "attention", "tokens 0 to 0 get other bits"),
    ],
)
def test_a_quantized_cache(run_doctor, monkeypatch, tmp_path, fault, failed, reason):
    pack, attend = cache.pack, cache.attend_packed

    def faulty(query, rows, fmt, sequences, scale):
        out = attend(query, rows, fmt, sequences, scale * (1.1 if fault == "values" else 1))
        return out * 1.005 if fault == "decoding" and len(query) == 1 else out

    monkeypatch.setattr(cache, "TOKENS", 80)
    monkeypatch.setattr(cache, "attend_packed", faulty)
    monkeypatch.setattr(cache, "pack", lambda query, *rest: pack(query * (fault != "bytes"), *rest))
    recipe = tmp_path / "cache.yaml"
    recipe.write_text(
        "precisions: {four: {format: nvfp4}, eight: {format: mxfp8}}\n"
        "rules: [{modules: kv_cache, precision: four}, {layers: 0, modules: kv_cache.keys, precision: eight}]"
    )
    code, checks = run_doctor(str(recipe))
    pairs = [f"kv_cache with {keys} keys and NVFP4 values" for keys in ("NVFP4", "MXFP8")]
    assert {f"{pair}: {part}" for pair in pairs for part in ("bytes", "attention")} < set(checks)
    assert named(checks, "failed") == {f"{pair}: {failed}" for pair in pairs if fault}
    assert code == bool(fault) and all(reason in checks[name][1] for name in named(checks, "failed"))


def test_stray_variables_fail_and_are_left_as_they_were(run_doctor, monkeypatch):
    monkeypatch.setenv("NVTE_USE_FAST_MATH", "1")
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6_ERR_MODE", "mse")
    before = dict(os.environ)
    code, checks = run_doctor()
    assert code == 1 and named(checks, "failed") == {"variables"}
    assert "NVTE_USE_FAST_MATH=1" in checks["variables"][1] and "FLASHINFER" not in checks["variables"][1]
    assert {name: os.environ.get(name) for name in KNOWN} == {name: before.get(name) for name in KNOWN}


def test_wrong_arithmetic_and_broken_libraries_fail(run_doctor, monkeypatch):
    def other_error_mode(operand):
        return quantizers.ours(replace(operand, format=replace(operand.format, four_over_six="mae")))

    def broken(operand):
        raise OSError("libcublas.so: undefined symbol")

    def other_backward(precision, numerics, *tensors):
        return expert.ours(precision, replace(numerics, backward="high_precision"), *tensors)

    monkeypatch.setattr(quantizers, "IMPLEMENTATIONS", {"mae": other_error_mode, "broken": broken})
    # Not even where a known difference is excused may a real one pass.
    monkeypatch.setattr(quantizers, "_OTHER_ERROR_FORMULA", (other_error_mode,))
    monkeypatch.setattr(expert, "IMPLEMENTATIONS", {"backward": other_backward})
    code, checks = run_doctor()
    assert (
        code == 1
        and named(checks, "passed") == {"variables", "back end"}
        and len(named(checks, "failed")) == 5
    )
    assert "undefined symbol" in checks["nvfp4 weights: broken"][1]
    assert "gradient" in checks["nvfp4 expert: backward"][1]


@pytest.mark.parametrize(
    ("options", "check", "reason"),
    [
        ("--backend te", "back end", "The te back end cannot run here"),
        ("--engine sglang", "engine: sglang", "is not installed for"),
        ("--engine vllm --plugin --engine-python /no/python", "engine: vllm", "/no/python"),
    ],
)
def test_what_is_asked_for_and_missing_fails(run_doctor, options, check, reason):
    code, checks = run_doctor("nvfp4-w4a16", *options.split())
    assert code == 1 and named(checks, "failed") == {check} and reason in checks[check][1]
