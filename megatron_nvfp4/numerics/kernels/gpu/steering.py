"""`cpu.steering`, with a warp for each key. Its queries stay in registers."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics.kernels import STEERING_CAUTION, STEERING_MOVES
from megatron_nvfp4.numerics.kernels.gpu import minifloat
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_halves


def steer(
    queries: Tensor, key: Tensor, codes: Tensor, scales: Tensor, amax: Tensor | None, fmt: Format
) -> Tensor:
    (rows, heads, width), out = queries.shape, codes.new_empty(codes.shape)
    _steer[(rows,)](
        dense(queries), dense(key), dense(codes), dense(scales), optional_dense(amax), out,
        heads, width, fmt.ceiling, STEERING_CAUTION, STEERING_MOVES,
        num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(out),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize_on_alignment=["amaxes"])
def _steer(
    queries: tl.tensor, keys: tl.tensor, codes: tl.tensor, scales: tl.tensor, amaxes: tl.tensor,
    out: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, CEILING: tl.constexpr, CAUTION: tl.constexpr,
    MOVES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    place = row * WIDTH + column
    if amaxes is None:
        nearest = tl.load(codes + place).to(tl.int32)
        factor = minifloat.decode_e8m0(tl.load(scales + (place >> 5)))
    else:
        nearest = (tl.load(codes + (place >> 1)).to(tl.int32) >> 4 * (column & 1)) & 0xF
        factor = (minifloat.decode_e4m3(tl.load(scales + (place >> 4))) * tl.load(amaxes + row)) * (
            1 / CEILING
        )
    sign, largest = (0x80, 0x7E) if amaxes is None else (0x8, 0x7)
    exact, rounded = tl.load(keys + place).to(tl.float32), _value(nearest, factor, amaxes is None)
    size = (nearest & (sign - 1)) + tl.where(tl.abs(exact) > tl.abs(rounded), 1, -1)
    other = (nearest & sign) | tl.minimum(tl.maximum(size, 0), largest)
    error, step = rounded - exact, _value(other, factor, amaxes is None) - rounded

    own, power = queries + row * (HEADS * WIDTH), tl.zeros((1, WIDTH), tl.float32)
    heads: tl.tuple = ()
    misses: tl.tuple = ()
    for index in tl.static_range(HEADS):
        head = tl.load(own + index * WIDTH + column).to(tl.float32)
        power += product_to_add(head, head)
        heads += (head,)
        misses += (sum_by_halves(product_to_add(head, error)),)
    caution = sum_by_halves(power) * (CAUTION / WIDTH)
    curvature, code = power + caution, nearest
    for _ in range(MOVES):
        slope = product_to_add(caution, error)
        for index in tl.static_range(HEADS):
            slope += product_to_add(heads[index], misses[index])
        change = step * ((slope + slope) + product_to_add(step, curvature))
        change = tl.where(change < 0, change, 0.0)
        best = tl.min(change, 1, keep_dims=True)
        at = tl.min(tl.where(change == best, column, WIDTH), 1, keep_dims=True)
        chosen = (column == at) & (best < 0)
        taken = tl.sum(tl.where(chosen, step, 0.0), 1, keep_dims=True)  # one term, so in no order
        updated: tl.tuple = ()
        for index in tl.static_range(HEADS):
            entry = tl.load(own + index * WIDTH + at).to(tl.float32)
            updated += (misses[index] + product_to_add(entry, taken),)
        misses = updated
        error, step = tl.where(chosen, error + step, error), tl.where(chosen, -step, step)
        code = tl.where(chosen, code ^ nearest ^ other, code)

    if amaxes is None:
        tl.store(out + place, code.to(tl.uint8))
    else:
        low, high = code.reshape(WIDTH // 2, 2).split()
        tl.store(out + row * (WIDTH // 2) + tl.arange(0, WIDTH // 2), (low | high << 4).to(tl.uint8))


@triton.jit
def _value(code: tl.tensor, factor: tl.tensor, IS_WIDE: tl.constexpr) -> tl.tensor:
    element = (
        minifloat.decode_e4m3(code.to(tl.uint8)) if IS_WIDE else minifloat.decode_e2m1(code.to(tl.uint32))
    )
    return product_to_add(element, factor)
