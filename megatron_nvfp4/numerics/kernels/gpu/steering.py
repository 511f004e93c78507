"""`cpu.steering` for a warp that has one key. Its queries stay in registers."""

import triton
import triton.language as tl

from megatron_nvfp4.numerics.kernels import STEERING_CAUTION, STEERING_MOVES
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_halves

_CAUTION, _MOVES = tl.constexpr(STEERING_CAUTION), tl.constexpr(STEERING_MOVES)


@triton.jit
def load_heads(queries: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Apart from `steered`, so that they can arrive while the key is being quantized."""
    heads: tl.tuple = ()
    for index in tl.static_range(HEADS):
        heads += (tl.load(queries + index * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.float32),)
    return heads


@triton.jit
def steered(
    queries: tl.tensor, heads: tl.tuple, key: tl.tensor, nearest: tl.tensor, factor: tl.tensor,
    IS_WIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The codes of a [1, width] key, from its `nearest` ones and what each is multiplied by."""
    HEADS: tl.constexpr = len(heads)
    WIDTH: tl.constexpr = key.shape[1]
    column = tl.arange(0, WIDTH)[None, :]
    sign, largest = (0x80, 0x7E) if IS_WIDE else (0x8, 0x7)
    exact, rounded = key.to(tl.float32), _value(nearest, factor, IS_WIDE)
    size = (nearest & (sign - 1)) + tl.where(tl.abs(exact) > tl.abs(rounded), 1, -1)
    other = (nearest & sign) | tl.minimum(tl.maximum(size, 0), largest)
    error, step = rounded - exact, _value(other, factor, IS_WIDE) - rounded

    power = tl.zeros((1, WIDTH), tl.float32)
    misses: tl.tuple = ()
    for index in tl.static_range(HEADS):
        power += product_to_add(heads[index], heads[index])
        misses += (_total(product_to_add(heads[index], error)),)
    caution = _total(power) * (_CAUTION / WIDTH)
    curvature, code = power + caution, nearest
    for _ in range(_MOVES):
        slope = product_to_add(caution, error)
        for index in tl.static_range(HEADS):
            slope += product_to_add(heads[index], misses[index])
        change = step * ((slope + slope) + product_to_add(step, curvature))
        # A warp reduces integers in one instruction. The bits of a negative number grow as it falls.
        gain = tl.where(change < 0, minifloat.bits_of(change), 0)
        best = tl.max(gain)
        at = tl.min(tl.where(gain == best, column, WIDTH))
        chosen = (column == at) & (best != 0)
        taken = minifloat.float_of(tl.max(tl.where(chosen, minifloat.bits_of(step), 0)))
        updated: tl.tuple = ()
        for index in tl.static_range(HEADS):
            entry = tl.load(queries + index * WIDTH + at).to(tl.float32)
            updated += (misses[index] + product_to_add(entry, taken),)
        misses = updated
        error, step = tl.where(chosen, error + step, error), tl.where(chosen, -step, step)
        code = tl.where(chosen, code ^ nearest ^ other, code)
    return code


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    """As a scalar. A [1, 1] tensor would pass on its layout, in which each thread holds the whole key."""
    return tl.sum(sum_by_halves(x))


@triton.jit
def _value(code: tl.tensor, factor: tl.tensor, IS_WIDE: tl.constexpr) -> tl.tensor:
    element = (
        minifloat.decode_e4m3(code.to(tl.uint8)) if IS_WIDE else minifloat.decode_e2m1(code.to(tl.uint32))
    )
    return product_to_add(element, factor)
