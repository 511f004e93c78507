"""NeMo-RL: overrides for its own per-token NVFP4 rollout, or for this package on both sides."""

from dataclasses import replace

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets import transformer_engine, vllm
from megatron_nvfp4.targets.checkpoint import stored_precision
from megatron_nvfp4.targets.engine import PLUGIN, require_routed_only, rollout_settings
from megatron_nvfp4.targets.hydra import Keys, overrides
from megatron_nvfp4.targets.megatron import PRECISION_FILE, native_plan
from megatron_nvfp4.targets.settings import Request, Settings

TRAINER = "policy.megatron_cfg"
ENGINE = "policy.generation.vllm_cfg"
ENGINE_OPTIONS = "policy.generation.vllm_kwargs"
PER_TOKEN_ROLLOUT = "policy.generation.nvfp4_pertoken_rollout.enabled"


def emit_nemo_rl(request: Request) -> Settings:
    if request.plugin:
        return _through_plugin(request)
    require_routed_only(request, "NeMo-RL's rollout quantizes routed experts only")
    precision = stored_precision(request.plan, request.shapes)
    keys: Keys = {
        "policy.precision": "bfloat16",
        f"{ENGINE}.precision": "bfloat16",
        f"{ENGINE}.kv_cache_dtype": "auto",
        f"{TRAINER}.fp4_cfg.enabled": precision is not None,
        PER_TOKEN_ROLLOUT: precision is not None,
    }
    if precision is None:
        return Settings(args=overrides(keys))
    if precision.format != "nvfp4" or precision.activations != "per_token":
        raise InputError("These settings cover NeMo-RL's NVFP4 rollout with per-token activations only.")
    if (
        precision.weight_four_over_six
        or precision.activation_four_over_six
        or precision.weight_block != "1x16"
    ):
        raise InputError(
            "In NeMo-RL, vLLM quantizes weights and activations itself, in 1x16 blocks without 4/6."
        )
    if request.engine_gpus > 1:
        raise InputError(
            "NeMo-RL's NVFP4 rollout allows no expert parallelism, so an engine of several GPUs would split "
            "each expert and its per-token scales. Use --engine-gpus 1."
        )
    native = native_plan(replace(request, pipeline_stages=1), remedy="")
    if native is None or native.names_layers:
        raise InputError("NeMo-RL's rollout keeps BF16 layers at the two ends only.")

    trainer_env = transformer_engine.variables(request.plan, precision)
    engine_env = vllm.variables(precision)
    keys |= {
        f"{TRAINER}.enabled": True,
        f"{TRAINER}.fp4_cfg.fp4": "e2m1",
        f"{TRAINER}.fp4_cfg.fp4_recipe": "nvfp4",
        f"{TRAINER}.fp4_cfg.fp4_param": False,
        f"{TRAINER}.first_last_layers_bf16": bool(native.first_bf16 or native.last_bf16),
        f"{TRAINER}.num_layers_at_start_in_bf16": native.first_bf16,
        f"{TRAINER}.num_layers_at_end_in_bf16": native.last_bf16,
        f"{TRAINER}.te_precision_config_file": str(request.folder / PRECISION_FILE),
        f"{TRAINER}.expert_tensor_parallel_size": 1,
        "policy.generation.backend": "vllm",
        "policy.generation.colocated.enabled": True,
        f"{ENGINE_OPTIONS}.moe_backend": "auto",  # NeMo-RL's Qwen3 configs say triton, which has no NVFP4
        **{f"{ENGINE}.{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "expert")},
        # Ray's workers get their variables from the config.
        **{f"{TRAINER}.env_vars.{name}": value for name, value in trainer_env.items()},
        **{f"{ENGINE}.env_vars.{name}": value for name, value in engine_env.items()},
    }
    return Settings(
        env=trainer_env | engine_env,
        args=overrides(keys),
        files={PRECISION_FILE: native.precision_file},
        notes=["Append the overrides to examples/run_grpo.py, in a NeMo-RL that has nvfp4_pertoken_rollout."],
    )


def _through_plugin(request: Request) -> Settings:
    both = rollout_settings("vllm", request)
    keys: Keys = {
        "policy.precision": "bfloat16",
        f"{TRAINER}.enabled": True,
        f"{TRAINER}.expert_tensor_parallel_size": 1,
        "policy.generation.backend": "vllm",
        f"{ENGINE}.precision": "bfloat16",
        f"{ENGINE}.kv_cache_dtype": "auto",
        f"{ENGINE}.pipeline_parallel_size": 1,
        **{f"{ENGINE}.{kind}_parallel_size": request.engine_gpus for kind in ("tensor", "expert")},
        f"{ENGINE_OPTIONS}.quantization": PLUGIN,
        **{
            f"{side}.env_vars.{name}": value for side in (TRAINER, ENGINE) for name, value in both.env.items()
        },
    }
    note = "Append the overrides to `python -m megatron_nvfp4.hosts.nemo_rl_driver examples/run_grpo.py`."
    return both + Settings(args=overrides(keys), notes=[note])
