"""One random model, in BF16 or FP8, that an SGLang server draws for itself. No checkpoint is written."""

import base64
import math
import pickle
from itertools import groupby

import torch

from benchmarks.block_fp8 import QUANTIZATION_CONFIG, encode_fp8
from megatron_nvfp4.checkpoints.block_fp8 import SCALE_SUFFIX
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import model_tensors

_LOADER = f"{__name__}.load"
FLAGS = "--load-format", "dummy", "--custom-weight-loader", _LOADER


def in_fp8(config, experts_only):
    """The config of that model's FP8 checkpoint."""
    spared = [one.name for one in describe_model(config).linears if experts_only and not one.routed]
    return config | {"quantization_config": QUANTIZATION_CONFIG | {"modules_to_not_convert": spared}}


def fp8_linears(shapes):
    declared = shapes.config.get("quantization_config") or {}
    if declared.get("quant_method") != QUANTIZATION_CONFIG["quant_method"]:
        return []
    spared = declared["modules_to_not_convert"]
    return [linear for linear in shapes.linears if linear.module and linear.name not in spared]


def fill(server):
    """It was started with `FLAGS`. The serving plugin quantizes what its recipe names."""
    nothing = base64.b64encode(pickle.dumps([])).decode()
    update = {"serialized_named_tensors": [nothing], "load_format": _LOADER, "torch_empty_cache": True}
    for route, body in (
        ("begin_weight_update", {}),
        ("update_weights_from_tensor", update),
        ("end_weight_update", {}),
    ):
        if not (answer := server.post(route, body)).is_success:
            raise SystemExit(f"SGLang took no weights: {answer.text}")
    return server


def load(model, _):
    """Runs in the server."""
    shapes = describe_model(model.config.name_or_path)
    model.load_weights(random_tensors(shapes, next(model.parameters()).device))


def random_tensors(shapes, device):
    """Embeddings are large and output projections small, or all tokens would soon choose the same experts."""
    draw, quantized = (
        torch.Generator(device).manual_seed(0),
        {f"{one.name}.weight" for one in fp8_linears(shapes)},
    )
    for template, name, shape in _by_expert(shapes):
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
        std = 1.0 if "embed_tokens" in name else 0.02
        std /= math.sqrt(2 * len(shapes.layer_names)) if "o_proj" in name else 1
        tensor = tensor.fill_(1) if len(shape) == 1 else tensor.normal_(std=std, generator=draw)
        stored = encode_fp8(tensor) if template in quantized else (tensor,)
        yield from zip((name, name + SCALE_SUFFIX), stored, strict=False)


def _by_expert(shapes):
    """An expert's matrices follow each other, since its gate cannot be packed without its partner."""
    for _, group in groupby(model_tensors(shapes), lambda tensor: tensor[0].partition(EXPERT)[0]):
        tensors = dict(group)
        for expert in range(shapes.experts if EXPERT in next(iter(tensors)) else 1):
            yield from ((name, name.replace(EXPERT, str(expert)), shape) for name, shape in tensors.items())
