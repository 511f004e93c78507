"""verl's keys, as the flags of Megatron and of an engine."""

from megatron_nvfp4.audit.frameworks.overrides import Overrides
from megatron_nvfp4.audit.launch import Launch

ROOT = "actor_rollout_ref"
_ACTOR, _ROLLOUT = f"{ROOT}.actor", f"{ROOT}.rollout"
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"
_SIZES = ("tensor_model_parallel_size", "expert_tensor_parallel_size", "pipeline_model_parallel_size")
_PRECISION_FIELDS = (
    "fp4_recipe",
    "fp8_recipe",
    "first_last_layers_bf16",
    "num_layers_at_start_in_bf16",
    "num_layers_at_end_in_bf16",
)


def trainer(keys: Overrides) -> Launch:
    fields = f"{_ACTOR}.megatron.override_transformer_config"
    words = keys.flags(f"{_ACTOR}.megatron", *_SIZES) + keys.flags(fields, *_PRECISION_FIELDS)
    words += [f"--{name}-format={kind}" for name in ("fp4", "fp8") if (kind := keys.take(f"{fields}.{name}"))]
    if not _fakes_quantization(keys):
        words.append("--fp16" if keys.take(f"{_ACTOR}.megatron.dtype") == "float16" else "--bf16")
    return keys.side(words, keys.section(_VARIABLES), _ACTOR, f"{ROOT}.model")


def sampler(keys: Overrides) -> Launch:
    engine = keys.take(f"{_ROLLOUT}.name") or "vllm"
    if engine not in ("sglang", "vllm"):
        return keys.unknown_engine(engine)
    words = [engine, "serve", *keys.flags(_ROLLOUT, "dtype", "data_parallel_size")]
    words.append(f"--tensor-parallel-size={keys.take(f'{_ROLLOUT}.tensor_model_parallel_size') or 2}")
    if (experts := keys.take(f"{_ROLLOUT}.expert_parallel_size")) not in (None, "1"):
        words.append("--enable-expert-parallel" if engine == "vllm" else f"--ep-size={experts}")
    method = keys.take(f"{_ROLLOUT}.quantization") or "unquant"
    faked = _fakes_quantization(keys)
    if not faked:
        words.append(f"--quantization={'fp8_per_block' if method == 'fp8' else method}")
    words += keys.flags(f"{_ROLLOUT}.engine_kwargs.{engine}")
    return keys.side(words, keys.section(_VARIABLES), _ROLLOUT, *faked)


def _fakes_quantization(keys: Overrides) -> list[str]:
    """The sections that switch on ModelOpt's fake quantization, which audit leaves unread."""
    found = []
    for section in (f"{_ACTOR}.megatron.qat", f"{_ACTOR}.fsdp_config.qat", f"{_ACTOR}.qat"):
        if str(keys.peek(f"{section}.enable")).lower() == "true":
            found.append(section)
        else:
            keys.section(section)
    return found
