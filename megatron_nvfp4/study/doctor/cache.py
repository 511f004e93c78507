"""Stores keys and values as a quantized KV cache does, attends to them, and compares with the definitions."""

from itertools import pairwise, product

import torch
from torch import Tensor

from megatron_nvfp4.formats import CacheFormat, Format
from megatron_nvfp4.numerics import NVFP4, reference
from megatron_nvfp4.numerics.bitwise.attention import Sequences, WholeSequences, attend_packed
from megatron_nvfp4.numerics.cache_rows import pack, unpack
from megatron_nvfp4.numerics.kernels.cpu.steering import steer
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.recipe.layout import CACHE, CACHE_PARTS
from megatron_nvfp4.study.doctor.check import Status, default_device, sample_tensor
from megatron_nvfp4.study.doctor.expert import TOLERANCE

# Qwen3-30B-A3B's heads on four ranks, and so many tokens that the kernel's first split has two blocks.
TOKENS, HEADS, WIDTH = 600, 8, 128


def cache_formats(recipe: Recipe) -> list[CacheFormat]:
    """Each format that a rule gives to keys, with each that one gives to values. That needs no model."""
    keys, values = (
        [rule.precision.cache_format for rule in recipe.rules if {CACHE, part} & {*(rule.modules or ())}]
        for part in CACHE_PARTS
    )
    pairs = dict.fromkeys(product(keys or [None], values or [None]))
    return [CacheFormat(*pair) for pair in pairs if any(pair)]


def compare_rows(fmt: CacheFormat) -> tuple[Status, str]:
    device, (query, key, value) = default_device(), _inputs()
    rows = pack(query.to(device), key.to(device), value.to(device), fmt).cpu()[:, 0]
    expected = torch.zeros_like(rows)
    stored = _definition(key[:, 0], fmt.keys, query), _definition(value[:, 0], fmt.values, None)
    for fields, parts in zip(fmt.fields(WIDTH), stored, strict=True):
        for field, part in zip(fields, parts, strict=True):
            if part is not None:
                expected[:, field] = part.view(TOKENS, -1).view(torch.uint8)
    if differing := int((rows != expected).any(1).sum()):
        return "failed", f"{differing} of {TOKENS} rows differ from the reference's"
    return "passed", f"all {TOKENS} rows equal the reference's"


def compare_attention(fmt: CacheFormat) -> tuple[Status, str]:
    device, (query, key, value) = torch.device(default_device()), _inputs()
    rows, scale = pack(query, key, value, fmt), WIDTH**0.5 / 4  # so that scores are of order 1
    keys, values = (part[:, 0].double() for part in unpack(rows, WIDTH, fmt))
    future = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)[:, None]
    expected = (query.double() @ keys.T * scale + future).softmax(2) @ values

    query, rows = query.to(device), rows.to(device)
    whole = attend_packed(query, rows, fmt, WholeSequences((TOKENS,)).sequences(device), scale)
    error = float(((whole.cpu() - expected).norm() / expected.norm()).nan_to_num(nan=torch.inf))
    detail = f"relative error {error:.1e}; the limit is {TOLERANCE:.0e}"
    if error > TOLERANCE:
        return "failed", detail
    slots = torch.arange(TOKENS, dtype=torch.int32, device=device).flip(0)[None]
    for start, stop in pairwise((0, 1, 70, TOKENS - 1, TOKENS)):
        spans = torch.tensor([[0, stop - start, 0, stop]], dtype=torch.int32, device=device)
        paged = Sequences(spans, stop - start, slots=slots)
        if not attend_packed(query[start:stop], rows.flip(0), fmt, paged, scale).equal(whole[start:stop]):
            return "failed", f"a sampler's tokens {start} to {stop - 1} get other bits than a trainer's"
    return "passed", f"training, prefill and decoding give the same bits; {detail}"


def _inputs() -> list[Tensor]:
    return [
        sample_tensor(TOKENS * heads, WIDTH, seed).view(TOKENS, heads, WIDTH)
        for seed, heads in enumerate((HEADS, 1, 1))
    ]


def _definition(x: Tensor, fmt: Format | None, queries: Tensor | None) -> tuple[Tensor | None, ...]:
    """In the order of `CacheFields`."""
    if fmt is None:
        return x, None, None
    amax = None
    if isinstance(fmt, NVFP4):
        codes, scales = reference.quantize_nvfp4(x, amax := x.float().abs().amax(1), fmt)
    else:
        codes, scales = reference.quantize_mxfp8(x)
    return codes if queries is None else steer(queries, x, codes, scales, amax, fmt), amax, scales
