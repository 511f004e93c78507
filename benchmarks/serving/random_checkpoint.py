"""Checkpoints of one random model under any recipe, or in FP8. A server that loads one needs no sync."""

import json
import math
import zlib

import torch
from safetensors.torch import save_file

from benchmarks.block_fp8 import QUANTIZATION_CONFIG, encode_fp8
from megatron_nvfp4.checkpoints.block_fp8 import SCALE_SUFFIX
from megatron_nvfp4.checkpoints.writer import describing_files
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import field_name, model_tensors, scale_groups
from megatron_nvfp4.packing.pack import pack

FP8 = "fp8"


def write_checkpoint(folder, config, recipe):
    shapes = describe_model(config)
    if recipe in ("bf16", FP8):
        declared = {"quantization_config": QUANTIZATION_CONFIG} if recipe == FP8 else {}
        files = {"config.json": json.dumps(config | declared).encode()}
    else:
        files = describing_files(plan_model(recipe, shapes), shapes)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    places = {}
    for number, stacks in enumerate(stored_stacks(shapes, recipe)):
        tensors = {
            name.replace(EXPERT, str(expert)): tensor.clone()
            for name, stack in stacks.items()
            for expert, tensor in enumerate(stack.contiguous().cpu())
        }
        save_file(tensors, folder / (file := f"model-{number:05d}.safetensors"))
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def stored_stacks(shapes, recipe):
    """The tensors of each file, stacked over their experts."""
    left = dict(model_tensors(shapes))
    for group in [] if recipe == FP8 else scale_groups(plan_model(recipe, shapes), shapes):
        parts = {name: random_stack(name, left.pop(name), shapes) for name in group.shapes}
        rows = [part.shape[1] for part in parts.values()]
        yield {
            field_name(name, field): piece
            for field, stack in pack(torch.cat([*parts.values()], 1), group.format).items()
            for name, piece in zip(
                parts, stack.split(rows, 1) if stack.ndim > 1 else [stack] * len(rows), strict=True
            )
        }
    in_fp8 = {f"{linear.name}.weight" for linear in shapes.linears if linear.module and recipe == FP8}
    for name, shape in left.items():
        stack = random_stack(name, shape, shapes)
        stored = encode_fp8(stack) if name in in_fp8 else (stack,)
        yield dict(zip((name, name + SCALE_SUFFIX), stored, strict=False))


def random_stack(name, shape, shapes):
    """Embeddings are large and output projections small, or all tokens would soon choose the same experts."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stack = torch.ones(shapes.experts if EXPERT in name else 1, *shape, dtype=torch.bfloat16, device=device)
    if len(shape) == 1:
        return stack
    std = 1.0 if "embed_tokens" in name else 0.02
    std /= math.sqrt(2 * len(shapes.layer_names)) if "o_proj" in name else 1
    return stack.normal_(std=std, generator=torch.Generator(device).manual_seed(zlib.crc32(name.encode())))
