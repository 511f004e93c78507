"""NeMo-RL's keys, as the flags of Megatron and of an engine."""

import json

from megatron_nvfp4.audit.frameworks.overrides import Overrides
from megatron_nvfp4.audit.launch import Launch, bf16_ends
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.targets.nemo_rl import ENGINE, ENGINE_OPTIONS, PER_TOKEN_ROLLOUT, TRAINER
from megatron_nvfp4.targets.settings import ENGINE_VARIABLE

ROOT = "policy"
_GENERATION = "policy.generation"
_ENDS = ("first", "last")
_SIZES = ("tensor_model_parallel_size", "expert_tensor_parallel_size", "pipeline_model_parallel_size")


def trainer(keys: Overrides) -> Launch:
    words = keys.flags(TRAINER, "te_precision_config_file", *_SIZES)
    ends = keys.flags(TRAINER, "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")
    if keys.is_on(f"{TRAINER}.first_last_layers_bf16"):
        words += ["--first-last-layers-bf16", *ends]
    fp4, fp8 = (keys.section(f"{TRAINER}.fp{bits}_cfg") for bits in (4, 8))
    if keys.is_on(f"{TRAINER}.fp4_cfg.enabled"):
        words += ["--fp4-format=e2m1", *["--fp4-param-gather"] * keys.is_on(f"{TRAINER}.fp4_cfg.fp4_param")]
    elif keys.is_on(f"{TRAINER}.fp8_cfg.enabled"):
        words += ["--fp8-format=e4m3", *keys.flags(f"{TRAINER}.fp8_cfg", "fp8_recipe")]
    precision = keys.take("policy.precision")
    # ModelOpt's fake quantization is left unread, and the trainer's layers unknown.
    if (precision or fp4 or fp8) and not keys.peek("policy.quant_cfg"):
        words.append("--fp16" if precision == "float16" else "--bf16")
    return keys.side(words, keys.section(f"{TRAINER}.env_vars"), ROOT, without=_GENERATION)


def sampler(keys: Overrides, shapes: ModelShapes) -> Launch:
    backend = keys.take(f"{_GENERATION}.backend") or "vllm"
    keys.take(f"{_GENERATION}.real_quant_export_cpu_offload")  # on by default, and changes no number
    if backend == "sglang":
        section = f"{_GENERATION}.sglang_cfg"
        env = keys.section(f"{section}.env_vars")
        words = ["sglang.launch_server", *keys.flags(section), *keys.flags(f"{_GENERATION}.sglang_kwargs")]
        return keys.side(words, env, section, f"{_GENERATION}.quant", f"{_GENERATION}.real_quant")
    if backend != "vllm":
        return keys.unknown_engine(backend)
    env = keys.section(f"{ENGINE}.env_vars") | {ENGINE_VARIABLE: "vllm"}
    words = keys.flags(ENGINE, "tensor_parallel_size", "pipeline_parallel_size", "kv_cache_dtype")
    words += _quantization(keys, shapes) + _expert_parallelism(keys)
    words += keys.flags(ENGINE_OPTIONS)
    return keys.side(words and ["vllm", "serve", *words], env, _GENERATION, without=f"{_GENERATION}.sglang")


def _expert_parallelism(keys: Overrides) -> list[str]:
    """Where it is wider than tensor parallelism, NeMo-RL makes up the rest with data parallelism."""
    sizes = Launch(source=keys.launch.source)
    sizes.words = keys.flags(ENGINE, "expert_parallel_size", "tensor_parallel_size")
    experts, tensor = (sizes.number(f"--{kind}-parallel-size", default=1) for kind in ("expert", "tensor"))
    data = [f"--data-parallel-size={experts // tensor}"] * (experts > tensor)
    return ["--enable-expert-parallel", *data] if experts > 1 else []


def _quantization(keys: Overrides, shapes: ModelShapes) -> list[str]:
    precision, count = keys.take(f"{ENGINE}.precision"), len(shapes.layer_names)
    ignore = keys.items(f"{_GENERATION}.nvfp4_pertoken_rollout.additional_ignore")
    keywords = keys.items(f"{ENGINE}.quantization_ignored_layer_kws")
    if keys.is_on(PER_TOKEN_ROLLOUT):
        # NeMo-RL derives this rollout's BF16 layers from the trainer's.
        method, (first, last) = "nvfp4_per_token", bf16_ends(trainer(keys))
    elif precision == "fp8":
        method = "mxfp8" if keys.is_on(f"{ENGINE}.is_mx") else "fp8_per_block"
        counts = Launch(source=keys.launch.source)
        counts.words = keys.flags(ENGINE, "num_first_layers_in_bf16", "num_last_layers_in_bf16")
        first, last = (counts.number(f"--num-{end}-layers-in-bf16", default=0, least=0) for end in _ENDS)
        ignore = [
            linear.engine_name
            for linear in shapes.linears
            if any(keyword in linear.name_of(0) for keyword in keywords)
        ]
    elif precision and not keys.peek(f"{_GENERATION}.quant_cfg"):
        return ["--quantization=unquant", f"--dtype={precision}"]
    else:
        return []
    ignore += [f"*.layers.{layer}.*" for layer in range(count) if not first <= layer < count - last]
    return [f"--quantization={method}", "--quantization-config", json.dumps({"ignore": ignore})]
