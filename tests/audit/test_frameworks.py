"""Settings that are not flags of Megatron or an engine: config files, NeMo-RL's keys and verl's."""

from dataclasses import replace

import pytest
import yaml

from megatron_nvfp4 import InputError, load_recipe
from megatron_nvfp4.targets.framework_limits import FRAMEWORK_LIMITS
from tests.targets.cases import emitted, found, run_audit

PER_TOKEN = """--quantization-config '{"moe": {"activation": "nvfp4_per_token"}}'"""


def findings(report):
    return {(finding.severity, finding.check) for finding in report.findings}


@pytest.mark.parametrize(
    "flags",
    [
        "--config engine.yaml",
        "--config=engine.yaml",
        "--config other.yaml --moe-backend marlin --kv-cache-dtype fp8",
        "--moe-back marlin --kv_cache fp8",
        "--kernel-config.moe_backend marlin --kv-cache-dtype=fp8",
        """--kernel-config '{"moe_backend": "marlin"}' --kv-cache-dtype fp8""",
    ],
)
def test_every_way_to_give_vllm_a_setting_has_the_same_findings(flags, tmp_path):
    (tmp_path / "engine.yaml").write_text("moe-backend: marlin\nkv_cache_dtype: fp8\nenforce-eager: false")
    (tmp_path / "other.yaml").write_text("moe-backend: flashinfer_trtllm\nkv-cache-dtype: auto")
    script = f"export FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH=1\nvllm serve m {PER_TOKEN} {flags}"
    report = run_audit(tmp_path, rollout=script, recipe=load_recipe("nvfp4-rl-vllm"))
    assert findings(report) == {
        ("error", "moe-backend"),
        ("error", "activation-scales"),
        ("warning", "kv-cache"),
    }


def test_a_config_file_that_the_script_writes_or_that_is_missing(tmp_path):
    command = "python -m sglang.launch_server --config engine.yaml"
    assert "--config engine.yaml" in found(run_audit(tmp_path, rollout=command), "warning")["script"]
    written = f"cat > engine.yaml <<END\nkv-cache-dtype: fp8_e4m3\nEND\n{command}"
    assert findings(run_audit(tmp_path, rollout=written)) == {("warning", "kv-cache")}


@pytest.mark.parametrize(
    ("side", "text", "name"),
    [
        ("rollout", "python -m sglang.launch_server --torchao-config int4wo-128", "--torchao-config"),
        ("rollout", """vllm serve m --hf-overrides '{"quantization_config": {}}'""", "--hf-overrides"),
        ("rollout", """vllm serve m --quantization-config '{"linear": "mxfp8"}'""", "--quantization-config"),
        ("rollout", "vllm serve m -q awq", "awq"),
        ("rollout", "trtllm-serve m --backend pytorch", "trtllm-serve"),
        ("rollout", "python -m lmdeploy serve api_server m", "lmdeploy"),
        ("rollout", "VLLM_NVFP4_GEMM_BACKEND=marlin vllm serve m", "VLLM_NVFP4_GEMM_BACKEND"),
        ("rollout", "python train.py --sglang-config groups.yaml", "--sglang-config"),
        ("rollout", "python run_grpo.py policy.generation.backend=trtllm", "trtllm"),
        ("rollout", "python run_grpo.py policy.generation.quant_cfg=NVFP4_CFG", "generation.quant_cfg"),
        ("trainer", "python run_grpo.py policy.quant_cfg=NVFP4_CFG", "policy.quant_cfg"),
        ("rollout", "python run.py actor_rollout_ref.rollout.quantization=$Q", "quantization as unset"),
        ("rollout", "python run.py actor_rollout_ref.rollout.name=${ENGINE:-sglang}", "name as sglang"),
        ("trainer", "python run_grpo.py --config absent.yaml", "absent.yaml"),
        ("trainer", "python train.py --bf16 --kitchen-config-file k.yaml", "--kitchen-config-file"),
        ("trainer", "python train.py mixed_precision=bf16_with_nvfp4_mixed", "mixed_precision"),
        ("trainer", "python -m verl.trainer.main_ppo --config-name mine", "--config-name mine"),
        ("trainer", "python main_ppo.py actor_rollout_ref.actor.megatron.qat.enable=True", "qat.enable"),
        ("rollout", "python main_ppo.py actor_rollout_ref.actor.megatron.qat.enable=True", "qat.enable"),
    ],
)
def test_what_audit_cannot_read_is_named(side, text, name, tmp_path):
    report = run_audit(tmp_path, **{side: text})
    assert [finding.severity for finding in report.findings if name in finding.message] == ["warning"]


def nemo_config(trainer=None, **engine):
    generation = {"backend": "vllm", "vllm_cfg": {"precision": "${policy.precision}", **engine}}
    policy = {"precision": "bfloat16", "megatron_cfg": trainer or {"enabled": True}, "generation": generation}
    return yaml.safe_dump({"policy": policy})


MXFP8 = {"fp8_cfg": {"enabled": True, "fp8": "e4m3", "fp8_recipe": "mxfp8", "fp8_param": False}}
TAIL = {"first_last_layers_bf16": True, "num_layers_at_start_in_bf16": 0, "num_layers_at_end_in_bf16": 4}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (nemo_config(), None),
        (nemo_config(precision="fp8", is_mx=True), "BF16 in the trainer, but MXFP8 in the sampler"),
        (nemo_config(precision="fp8"), "BF16 in the trainer, but BLOCKWISE in the sampler"),
        (nemo_config(MXFP8), "MXFP8 in the trainer, but BF16 in the sampler"),
        (nemo_config(MXFP8 | TAIL, precision="fp8", is_mx=True, num_last_layers_in_bf16=4), None),
        (nemo_config(MXFP8 | TAIL, precision="fp8", is_mx=True, num_last_layers_in_bf16=3), "in layer 44"),
        (
            nemo_config(MXFP8, precision="fp8", is_mx=True, quantization_ignored_layer_kws=["o_proj"]),
            "attention.proj in layers 0-47: MXFP8 in the trainer",
        ),
    ],
)
@pytest.mark.parametrize("through_script", [False, True])
def test_nemo_rl_rollouts_in_fp8(config, expected, through_script, tmp_path):
    (tmp_path / "run.yaml").write_text(config)
    given = "uv run examples/run_grpo.py --config run.yaml grpo.seed=1" if through_script else config
    errors = found(run_audit(tmp_path, given, given))
    assert expected in errors["layer-map"] if expected else errors == {}


@pytest.mark.parametrize(
    "keys",
    [
        "policy.generation.vllm_cfg.kv_cache_dtype=fp8",
        "+policy.generation.vllm_kwargs.kv_cache_dtype=fp8",
        "policy.generation.backend=sglang policy.generation.sglang_cfg.kv_cache_dtype=fp8_e4m3",
        "+actor_rollout_ref.rollout.engine_kwargs.vllm.kv_cache_dtype=fp8",
        "actor_rollout_ref.rollout.name=sglang "
        "+actor_rollout_ref.rollout.engine_kwargs.sglang.kv_cache_dtype=fp8",
    ],
)
def test_a_quantized_kv_cache_in_any_framework(keys, tmp_path):
    script = f"python run.py {keys}"
    assert findings(run_audit(tmp_path, script, script)) == {("warning", "kv-cache")}


def test_nemo_rl_s_triton_back_end_is_overridden_by_emit_and_found_by_audit(tmp_path):
    (tmp_path / "qwen3.yaml").write_text("policy: {generation: {vllm_kwargs: {moe_backend: triton}}}")
    settings = emitted("nemo-rl", "nvfp4-baseline")
    whole = replace(settings, args=["--config", "qwen3.yaml", *settings.args])
    assert found(run_audit(tmp_path, whole, whole)) == {}
    without = replace(whole, args=[word for word in whole.args if "moe_backend" not in word])
    assert list(found(run_audit(tmp_path, without, without))) == ["moe-backend"]


def test_verl_s_trainer_and_rollout_are_compared(tmp_path):
    script = "python -m verl.trainer.main_ppo actor_rollout_ref.rollout.name=vllm"
    assert run_audit(tmp_path, script, script).findings == []
    for key, expected in (
        ("rollout.quantization=fp8", "quantizes with fp8_per_block, but the trainer"),
        (
            "actor.megatron.override_transformer_config.fp4=e2m1",
            "NVFP4 in the trainer, but BF16 in the sampler",
        ),
    ):
        slipped = f"{script} +actor_rollout_ref.{key}"
        assert expected in found(run_audit(tmp_path, slipped, slipped))["layer-map"]


def test_miles_config_file_wins_over_its_flags(tmp_path):
    (tmp_path / "custom.yaml").write_text("sglang_kv_cache_dtype: fp8_e4m3")
    settings = emitted("miles")
    settings = replace(settings, args=["--custom-config-path", "custom.yaml", *settings.args])
    assert findings(run_audit(tmp_path, settings, settings)) == {
        ("warning", "kv-cache"),
        ("warning", "miles-quantizer"),
    }


def test_variables_for_miles_trainer_do_not_reach_its_engines(tmp_path):
    script = """python train.py --train-env-vars '{"FLASHINFER_NVFP4_4OVER6": "1"}' --sglang-ep-size 1"""
    errors = found(run_audit(tmp_path, rollout=script, recipe=load_recipe("nvfp4-rl")))
    assert "FLASHINFER_NVFP4_4OVER6 is unset" in errors["activation-four-over-six"]


@pytest.mark.parametrize(
    ("target", "more", "message"),
    [
        *(
            (target, f"{key} {value}" if target == "miles" else f"++{key}={value}", f"{key}={value} {reason}")
            for target, rows in FRAMEWORK_LIMITS.items()
            for key, (reason, _, *values) in rows.items()
            for value in values
        ),
        ("verl", "actor_rollout_ref.rollout.pipeline_model_parallel_size=2", "--pipeline-parallel-size"),
        ("nemo-rl", "policy.generation.vllm_cfg.pipeline_parallel_size=2", "--pipeline-parallel-size"),
        ("nemo-rl", "policy.generation.vllm_cfg.expert_parallel_size=8", "--data-parallel-size"),
    ],
)
def test_a_framework_s_setting_that_stops_its_job_is_an_error(target, more, message, tmp_path):
    settings = emitted(target, plugin=True)
    assert run_audit(tmp_path, settings, settings).findings == []
    changed = replace(settings, args=[*settings.args, *more.split()])
    assert message in found(run_audit(tmp_path, changed, changed))["limit"]


def test_a_pasted_no_break_space_does_not_hide_the_recipe(tmp_path):
    config = "policy:\n  megatron_cfg:\n    env_vars:\n      MEGATRON_NVFP4_RECIPE:\u00a0nvfp4-rl\n"
    with pytest.raises(InputError, match=r"no-break space .* follows 'MEGATRON_NVFP4_RECIPE:'"):
        run_audit(tmp_path, config, config)


def test_an_engine_that_audit_does_not_know_is_not_taken_for_sglang(tmp_path):
    script = "MEGATRON_NVFP4_RECIPE=nvfp4-rl python run_grpo.py policy.generation.backend=other"
    assert found(run_audit(tmp_path, rollout=script, recipe=load_recipe("nvfp4-rl"))) == {}
