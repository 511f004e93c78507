"""The order of columns in which a product of two NVFP4 operands adds its terms.

Tensor cores give each of four threads two neighbouring columns out of every eight. In the stored order, a
thread would need a few codes and the scale of every block. So in each 64 columns, block q's elements are
dealt out to thread q's places. Both operands are widened in this order, whichever kernel multiplies them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import NVFP4, Format
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.memory import dense

# Groups of eight elements, which fill one 16-byte store.
_TILE = 512


def interleaves(activations: Format | None, width: int) -> bool:
    return isinstance(activations, NVFP4) and width % 64 == 0


def widen_interleaved(codes: Tensor, scales: Tensor) -> Tensor:
    """Code times block scale, in BF16."""
    out = codes.new_empty(*codes.shape[:-1], 2 * codes.shape[-1], dtype=torch.bfloat16)
    groups = out.numel() // 8
    _widen_interleaved[(triton.cdiv(groups, _TILE),)](dense(codes), dense(scales), out, groups, _TILE)
    return out


@triton.jit
def interleaved_pairs(low: tl.tensor, high: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """From [rows, blocks] of code words and scale pairs, [rows, 8 * blocks] pairs over `PAIR_GAIN`."""
    pairs: tl.tuple = ()
    first, second = minifloat.e2m1_all_apart(low), minifloat.e2m1_all_apart(high)
    for j in tl.static_range(4):
        pairs += (minifloat.multiply_pairs(tl.join(first[j], second[j]), factor[:, :, None]),)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    dealt = joined.reshape(low.shape[0], low.shape[1] // 4, 4, 8).permute(0, 1, 3, 2)
    return dealt.reshape(low.shape[0], low.shape[1] * 8)


@triton.jit
def store_interleaved(
    out: tl.tensor, block: tl.tensor, low: tl.tensor, high: tl.tensor, factor: tl.tensor, inside: tl.tensor
) -> None:
    """`block` numbers each entry's block. Every four entries must be four blocks that share 64 columns."""
    place = tl.arange(0, block.shape[0]) % 4
    words: tl.tuple = ()
    factors: tl.tuple = ()
    for q in tl.static_range(4):
        words += (tl.where(place < 2, _of_block(low, q), _of_block(high, q)) >> place % 2 * 8,)
        factors += (_of_block(factor, q),)
    for j in tl.static_range(2):
        _store_eight(out, block * 2 + j, words, j, factors, inside)


@triton.jit
def _of_block(x: tl.tensor, q: tl.constexpr) -> tl.tensor:
    fours = x.reshape(x.shape[0] // 4, 4)
    return tl.gather(fours, tl.full(fours.shape, q, tl.int32), 1).reshape(x.shape[0])


@triton.jit
def _store_eight(
    out: tl.tensor, group: tl.tensor, words: tl.tuple, j: tl.constexpr, factors: tl.tuple, inside: tl.tensor
) -> None:
    """Nibbles j and j + 4 of a word from each of four blocks."""
    pairs: tl.tuple = ()
    for q in tl.static_range(4):
        pairs += (minifloat.multiply_pairs(minifloat.e2m1_apart(words[q], j), factors[q]),)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])).reshape(group.shape[0], 4)
    at = out.to(tl.pointer_type(tl.uint32)) + group[:, None] * 4 + tl.arange(0, 4)[None, :]
    tl.store(at, minifloat.times_power_of_two(joined, 7), inside[:, None])


@triton.jit(do_not_specialize=["groups"])
def _widen_interleaved(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, groups: tl.int64, TILE: tl.constexpr
) -> None:
    # Hiding that neighbouring groups are contiguous keeps each on the thread that will store it.
    offset = tl.max_contiguous(tl.arange(0, TILE), 1)
    group = tl.program_id(0).to(tl.int64) * TILE + offset
    inside, first = (
        group < groups,
        codes.to(tl.pointer_type(tl.uint32)) + (group >> 3) * 8 + (offset >> 2) % 2,
    )
    four = tl.load(scales.to(tl.pointer_type(tl.uint32)) + (group >> 3), inside)
    words: tl.tuple = ()
    factors: tl.tuple = ()
    for q in tl.static_range(4):
        words += (tl.load(first + 2 * q, inside) >> offset % 4 * 4,)
        factors += (minifloat.stored_scale_pair((four >> 8 * q).to(tl.uint8)),)
    _store_eight(out, group, words, 0, factors, inside)
