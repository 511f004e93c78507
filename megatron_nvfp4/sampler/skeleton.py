"""transformers' model of a family, without weights. The sampler and `probe` put their own modules in it."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes


def completed_config(shapes: ModelShapes) -> Any:
    """The language model's config, with transformers' defaults."""
    from transformers import AutoConfig

    written = deepcopy(shapes.text_config) | {
        "model_type": shapes.family.transformers_type or shapes.model_type
    }
    # Weights are decoded as they are read, and a multimodal model's other parts are not built.
    for key in ("quantization_config", "vision_config", shapes.family.config_section or ""):
        written.pop(key, None)
    return AutoConfig.for_model(**written)


def transformers_config(shapes: ModelShapes) -> Any:
    """`completed_config`, which refuses a model that transformers cannot build."""
    try:
        config = completed_config(shapes)
        skeleton(config)
    except Exception as error:  # of several classes, some of them its own
        raise InputError(f"transformers refuses the model's config: {error}\nCorrect config.json.") from None
    if config.hidden_act != "silu":
        raise InputError(f"We run SwiGLU experts only, and this model has hidden_act '{config.hidden_act}'.")
    heads = config.num_attention_heads
    groups = config.num_key_value_heads or heads
    if heads % groups or 0 < shapes.experts < config.num_experts_per_tok:
        raise InputError(
            f"The model cannot share {groups} key-value heads among {heads}, or choose "
            f"{config.num_experts_per_tok} of {shapes.experts} experts. Correct config.json."
        )
    return config


def skeleton(config: Any) -> Any:
    """On the meta device."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def module_paths(model: nn.Module, shapes: ModelShapes) -> dict[str, str]:
    """Where `model` keeps each module and tensor that a checkpoint names. A layer's experts are one."""
    present = {path for path, _ in model.named_modules()} | set(model.state_dict())
    names = [tensor.name for tensor in shapes.tensors if not tensor.mtp]
    for linear in (linear for linear in shapes.linears if not linear.mtp):
        module = linear.engine_name if linear.routed else linear.name
        names += [module, f"{module}.weight", f"{module}.bias"]
    return {name: path for name in names for path in shapes.family.spellings_of(name) if path in present}
