"""verl's keys, as the flags of Megatron and of an engine."""

from megatron_nvfp4.audit.frameworks.overrides import Overrides
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE
from megatron_nvfp4.targets.verl import ACTOR, ROLLOUT, ROOT, VARIABLES

_SIZES = ("tensor_model_parallel_size", "expert_tensor_parallel_size", "pipeline_model_parallel_size")
_PRECISION_FIELDS = (
    "fp4_recipe",
    "fp8_recipe",
    "first_last_layers_bf16",
    "num_layers_at_start_in_bf16",
    "num_layers_at_end_in_bf16",
)


def trainer(keys: Overrides) -> Launch:
    fields = f"{ACTOR}.megatron.override_transformer_config"
    words = keys.flags(f"{ACTOR}.megatron", *_SIZES) + keys.flags(fields, *_PRECISION_FIELDS)
    words += [f"--{name}-format={kind}" for name in ("fp4", "fp8") if (kind := keys.take(f"{fields}.{name}"))]
    if not _fakes_quantization(keys):
        words.append("--fp16" if keys.take(f"{ACTOR}.megatron.dtype") == "float16" else "--bf16")
    return keys.side(words, keys.section(VARIABLES), ACTOR, f"{ROOT}.model")


def sampler(keys: Overrides) -> Launch:
    engine = keys.take(f"{ROLLOUT}.name") or "vllm"
    if engine not in ("sglang", "vllm"):
        return keys.unknown_engine(engine)
    words = [engine, "serve", *keys.flags(ROLLOUT, "dtype", "data_parallel_size")]
    words.append(f"--tensor-parallel-size={keys.take(f'{ROLLOUT}.tensor_model_parallel_size') or 2}")
    if stages := keys.take(f"{ROLLOUT}.pipeline_model_parallel_size"):
        words.append(f"--pipeline-parallel-size={stages}")
    if (experts := keys.take(f"{ROLLOUT}.expert_parallel_size")) not in (None, "1"):
        words.append("--enable-expert-parallel" if engine == "vllm" else f"--ep-size={experts}")
    method = keys.take(f"{ROLLOUT}.quantization") or "unquant"
    faked = _fakes_quantization(keys)
    if not faked:
        words.append(f"--quantization={'fp8_per_block' if method == 'fp8' else method}")
    words += keys.flags(f"{ROLLOUT}.engine_kwargs.{engine}")
    keys.section(f"{ROLLOUT}.engine_kwargs")  # verl ignores the other engine's
    side = keys.side(words, keys.section(VARIABLES), ROLLOUT, *faked)
    if side.env and side.env.get(RECIPE_VARIABLE):
        side.env.setdefault(ROLLOUT_VARIABLE, "1")  # as our plugin in verl does
    return side


def _fakes_quantization(keys: Overrides) -> list[str]:
    """The sections that switch on ModelOpt's fake quantization, which audit leaves unread."""
    found = []
    for section in (f"{ACTOR}.megatron.qat", f"{ACTOR}.fsdp_config.qat", f"{ACTOR}.qat"):
        if str(keys.peek(f"{section}.enable")).lower() == "true":
            found.append(section)
        else:
            keys.section(section)
    return found
