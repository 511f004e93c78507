"""x·Wᵀ with one order of summation, which a BLAS library changes with the number of rows.

Lane i of 16 adds the terms i, i + 16, ... in turn, and then the lanes are folded by halves.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn.functional import pad

from megatron_nvfp4.numerics.kernels.cpu.compiling import compiled
from megatron_nvfp4.numerics.kernels.cpu.threads import split

_LANES, _TILE = 16, 4
# This much of `x` stays in the cache while the weights stream past it.
_BAND_ELEMENTS = 1 << 16
_MULTIPLICATIONS_A_THREAD = 1 << 22


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    total = x.new_empty(len(x), len(weight), dtype=torch.float32)
    multiply_into(total, x, weight)
    return (total if bias is None else total + bias.float()).to(dtype)


def head_product(x: Tensor, weights: Tensor) -> Tensor:
    heads = zip(x.unbind(1), weights.unbind(), strict=True)
    return torch.stack([dense_product(rows, weight, None, x.dtype) for rows, weight in heads], 1)


def multiply_into(total: Tensor, x: Tensor, weight: Tensor) -> None:
    if tail := -x.shape[1] % _LANES:
        x, weight = pad(x, (0, tail)), pad(weight, (0, tail))
    weight = weight.view(torch.uint16) if weight.dtype == torch.bfloat16 else weight.float()
    arrays = (tensor.detach().contiguous().numpy() for tensor in (x.float(), weight, total))
    split(_multiply, len(weight), _MULTIPLICATIONS_A_THREAD // (x.numel() + 1) + 1, *arrays)


@compiled
def _multiply(start: int, stop: int, x: Any, weight: Any, total: Any) -> None:
    sums, band = np.empty(_TILE * _TILE, np.float32), (_BAND_ELEMENTS // (x.shape[1] + 1) | _TILE - 1) + 1
    for top in range(0, len(x), band):
        for column in range(start, stop, _TILE):
            for row in range(top, min(top + band, len(x)), _TILE):
                _multiply_tile(x, row, weight, column, sums)
                for i in range(min(_TILE, len(x) - row)):
                    for j in range(min(_TILE, stop - column)):
                        total[row + i, column + j] = sums[_TILE * i + j]


@intrinsic
def _multiply_tile(_: Any, x: Any, row: Any, weight: Any, column: Any, sums: Any) -> Any:
    """Four rows by four columns, in vector registers. Past an edge it repeats the last line."""
    ints, floats = ir.VectorType(ir.IntType(32), _LANES), ir.VectorType(ir.FloatType(), _LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right, out = (
            context.make_array(signature.args[index])(context, builder, args[index]) for index in (0, 2, 4)
        )
        length = builder.extract_value(left.shape, 1)
        number = length.type

        def lines(array: Any, first: Any) -> list[Any]:
            last = builder.sub(builder.extract_value(array.shape, 0), number(1))
            wanted = (builder.add(first, number(offset)) for offset in range(_TILE))
            inside = (builder.select(builder.icmp_signed("<", line, last), line, last) for line in wanted)
            return [builder.gep(array.data, [builder.mul(line, length)]) for line in inside]

        def load(line: Any, at: Any) -> Any:
            vector = ir.VectorType(line.type.pointee, _LANES)
            values = builder.load(builder.bitcast(builder.gep(line, [at]), vector.as_pointer()), align=2)
            if vector == floats:
                return values
            return builder.bitcast(builder.shl(builder.zext(values, ints), ints([16] * _LANES)), floats)

        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(floats, [floats] * 3), f"llvm.fma.v{_LANES}f32"
        )
        rows, columns = lines(left, args[1]), lines(right, args[3])
        totals = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(_TILE * _TILE)]
        with cgutils.for_range_slice(builder, number(0), length, number(_LANES)) as (at, _):
            a, b = [load(line, at) for line in rows], [load(line, at) for line in columns]
            for index, total in enumerate(totals):
                terms = [a[index // _TILE], b[index % _TILE], builder.load(total)]
                builder.store(builder.call(fma, terms), total)

        # Each round halves the lanes of every sum, and so fits two vectors into one.
        vectors = [builder.load(total) for total in totals]
        for half in (8, 4, 2, 1):
            low, high = ([lane for lane in range(2 * _LANES) if lane & half == bit] for bit in (0, half))
            vectors = [
                builder.fadd(*(builder.shuffle_vector(u, v, ints(lanes)) for lanes in (low, high)))
                for u, v in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        builder.store(vectors[0], builder.bitcast(out.data, floats.as_pointer()), align=4)

    return numba.types.void(x, numba.intp, weight, numba.intp, sums), generate
