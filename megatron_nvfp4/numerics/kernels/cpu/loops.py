"""The compiled loops. Each takes a range of work and raw addresses, and releases the GIL.

Numba notices edits only to a cached function's own file, so their helpers live here too.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from megatron_nvfp4.numerics.kernels.cpu.compiling import compiled, inline

f32, u32 = np.float32, np.uint32

PLAIN, MAE, MSE = range(3)
_FLOAT32_MAX = np.finfo(f32).max
# Blocks are transposed this many at a time, so that a vector lane follows one block and the
# error sums keep their left-to-right order.
_BATCH = 64
_E4M3 = np.array([m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)])
_E4M3[127] = np.nan
_E4M3 = np.concatenate((_E4M3, -_E4M3)).astype(f32)
_E8M0 = np.array([2.0 ** (n - 127) for n in range(255)] + [np.nan], dtype=f32)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@intrinsic
def _store_eight(_: Any, address: Any, word: Any, factor: Any) -> Any:
    """Stores the eight E2M1 values of `word` times `factor`. LLVM does not find these vectors itself."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ints, floats = ir.VectorType(ir.IntType(32), 8), ir.VectorType(ir.FloatType(), 8)

        def spread(value: Any, vector: Any) -> Any:
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, ints(None))

        def each(number: int) -> Any:
            return ints([number] * 8)

        nibbles = builder.lshr(spread(args[1], ints), ints(list(range(0, 32, 4))))
        size = builder.and_(nibbles, each(7))
        bits = builder.select(
            builder.icmp_signed("<", size, each(2)),
            builder.and_(builder.neg(size), each(0x3F000000)),
            builder.shl(builder.add(size, each(252)), each(22)),
        )
        bits = builder.or_(bits, builder.shl(builder.and_(nibbles, each(8)), each(28)))
        values = builder.fmul(builder.bitcast(bits, floats), spread(args[2], floats))
        builder.store(values, builder.inttoptr(args[0], floats.as_pointer()), align=4)

    return numba.types.void(numba.int64, numba.uint32, numba.float32), generate


@inline
def _array(address: int, start: int, count: int, dtype: Any, itemsize: int) -> Any:
    return numba.carray(_pointer(address + start * itemsize), count, dtype)


@inline
def _smaller(a: Any, b: Any) -> Any:
    """`b` if `a` is NaN."""
    return a if a < b else b


@inline
def _larger(a: Any, b: Any) -> Any:
    """`b` if `a` is NaN."""
    return a if a > b else b


@inline
def _read(address: int, bfloat16: bool, start: int, count: int, scratch: Any) -> Any:
    if not bfloat16:
        return _array(address, start, count, f32, 4)
    halves = _array(address, start, count, np.uint16, 2)
    for i in range(count):
        scratch[i] = u32(halves[i] << 16).view(f32)
    return scratch


@inline
def _round_e4m3(size: Any) -> Any:
    size = _smaller(size, f32(448))
    # Adding 2^20 times the power of two below leaves three bits after the leading one.
    shift = _larger(u32(f32(size).view(u32) & 0x7F800000).view(f32), f32(2.0**-6)) * f32(2.0**20)
    return (size + shift) - shift


@inline
def _e4m3_byte(rounded: Any) -> Any:
    subnormal = u32(f32(rounded + f32(2.0**14)).view(u32) & 7)
    return subnormal if rounded < f32(2.0**-6) else u32((f32(rounded).view(u32) >> 20) - 960)


@inline
def _round_e2m1(size: Any) -> Any:
    size = _smaller(size, f32(6))
    shift = _larger(u32(f32(size).view(u32) & 0x7F800000).view(f32), f32(1)) * f32(2.0**22)
    return (size + shift) - shift


@inline
def _e2m1_code(y: Any) -> Any:
    rounded = _round_e2m1(abs(y))
    code = _smaller(_smaller(rounded * f32(2), rounded + f32(2)), rounded * f32(0.5) + f32(4))
    sign = u32((f32(y).view(u32) >> 28) & 8) if y == y else u32(0)
    return u32(f32(code + f32(2.0**23)).view(u32) & 7 | sign)


@inline
def _inverse(scale: Any, encode: Any) -> Any:
    return _smaller(f32(1) / (scale * (f32(1) / encode)), _FLOAT32_MAX)


@compiled
def run_amax(start: int, stop: int, source: int, bfloat16: bool, length: int, target: int) -> None:
    """The largest magnitude of each run of `length` elements. As integers, NaN is above all else."""
    out = _array(target, 0, stop, u32, 4)
    for run in range(start, stop):
        if bfloat16:
            halves, top16 = _array(source, run * length, length, np.uint16, 2), np.uint16(0)
            for i in range(length):
                top16 = max(top16, np.uint16(halves[i] & 0x7FFF))
            out[run] = top16 << 16
        else:
            words, top = _array(source, run * length, length, u32, 4), u32(0)
            for i in range(length):
                top = max(top, u32(words[i] & 0x7FFFFFFF))
            out[run] = top


@compiled
def quantize_nvfp4(
    start: int, stop: int, source: int, bfloat16: bool, codes_at: int, scales_at: int,
    amax_at: int, blocks_per_amax: int, ceiling: int, error: int, fast_error: bool,
) -> None:  # fmt: skip
    scratch, x = np.empty(16 * _BATCH, f32), np.empty((16, _BATCH), f32)
    work = np.empty((8, _BATCH), f32)
    amax, encode, peak, inverse = work[0], work[1], work[2], work[3]
    scale, total = work[4:6], work[6:8]
    words = np.empty(_BATCH, u32)
    top = f32(ceiling)
    outer = _array(amax_at, 0, (stop - 1) // blocks_per_amax + 1, f32, 4)
    run, used = divmod(start, blocks_per_amax)
    for first in range(start, stop, _BATCH):
        count = min(_BATCH, stop - first)
        values = _read(source, bfloat16, 16 * first, 16 * count, scratch)
        for b in range(count):
            for j in range(16):
                x[j, b] = values[np.uint64(16 * b + j)]
            amax[b], peak[b] = outer[run], 0
            run, used = (run + 1, 0) if used + 1 == blocks_per_amax else (run, used + 1)
        for j in range(16):
            for b in range(count):
                peak[b] = _larger(abs(x[j, b]), peak[b])
        for b in range(count):
            ratio = _smaller(top / amax[b], _FLOAT32_MAX)
            encode[b] = ratio if (amax[b] > 0) & (ratio > 0) else f32(1)
            target = peak[b] * (encode[b] * f32(1 / 6)) if error == PLAIN else (peak[b] / f32(6)) * encode[b]
            scale[0, b], scale[1, b] = _round_e4m3(target), _round_e4m3(target * f32(1.5))

        if error != PLAIN:
            for candidate in range(2):
                s, sums = scale[candidate], total[candidate]
                for b in range(count):
                    inverse[b], sums[b] = _inverse(s[b], encode[b]), 0
                for j in range(16):
                    for b in range(count):
                        size = abs(x[j, b])
                        product = _round_e2m1(size * inverse[b]) * s[b]
                        d = product - size * encode[b] if fast_error else (product * amax[b]) / top - size
                        sums[b] += abs(d) if error == MAE else d * d
            for b in range(count):
                scale[0, b] = scale[1, b] if total[1, b] < total[0, b] else scale[0, b]

        scales, codes = (
            _array(scales_at, first, count, np.uint8, 1),
            _array(codes_at, 2 * first, 2 * count, u32, 4),
        )
        for b in range(count):
            inverse[b], scales[b] = _inverse(scale[0, b], encode[b]), _e4m3_byte(scale[0, b])
        for half in range(2):
            for j in range(8 * half, 8 * half + 8):
                for b in range(count):
                    words[b] = u32(words[b] >> 4) | u32(_e2m1_code(x[j, b] * inverse[b]) << 28)
            for b in range(count):
                codes[2 * b + half] = words[b]


@compiled
def quantize_mxfp8(start: int, stop: int, source: int, bfloat16: bool, codes_at: int, scales_at: int) -> None:
    scratch, inverse = np.empty(32 * _BATCH, f32), np.empty(32 * _BATCH, f32)
    scales = _array(scales_at, 0, stop, np.uint8, 1)
    for first in range(start, stop, _BATCH):
        count = min(_BATCH, stop - first)
        values = _read(source, bfloat16, 32 * first, 32 * count, scratch)
        for b in range(count):
            peak = f32(0)
            for j in range(32):
                peak = _larger(abs(values[np.uint64(32 * b + j)]), peak)
            bits = np.int64(f32(peak * f32(1 / 448)).view(u32))
            scales[first + b] = 0 if bits <= 0x400000 else min((bits + 0x7FFFFF) >> 23, 254)
            factor = _E8M0[254 - scales[first + b]]
            for j in range(32):
                inverse[np.uint64(32 * b + j)] = factor
        codes = _array(codes_at, 32 * first, 32 * count, np.uint8, 1)
        for i in range(32 * count):
            y = values[i] * inverse[i]
            code = _e4m3_byte(_round_e4m3(abs(y))) | (f32(y).view(u32) >> 24) & 0x80
            codes[i] = code if y == y else 0x7F


@compiled
def widen_nvfp4(
    start: int, stop: int, codes_at: int, scales_at: int, target: int,
    amax_at: int, blocks_per_amax: int, ceiling: int,
) -> None:  # fmt: skip
    """Float32 values; with no `amax_at`, code times block scale."""
    words, scales = _array(codes_at, 0, 2 * stop, u32, 4), _array(scales_at, 0, stop, np.uint8, 1)
    unit = f32(1 / ceiling) if amax_at else f32(1)
    for run in range(start // blocks_per_amax, (stop - 1) // blocks_per_amax + 1):
        amax = _array(amax_at, run, 1, f32, 4)[0] if amax_at else f32(1)
        for b in range(max(start, run * blocks_per_amax), min(stop, (run + 1) * blocks_per_amax)):
            factor = (_E4M3[scales[np.uint64(b)]] * amax) * unit
            _store_eight(target + 64 * b, words[np.uint64(2 * b)], factor)
            _store_eight(target + 64 * b + 32, words[np.uint64(2 * b + 1)], factor)


@compiled
def widen_mxfp8(start: int, stop: int, codes_at: int, scales_at: int, target: int) -> None:
    codes, scales = _array(codes_at, 0, 32 * stop, np.uint8, 1), _array(scales_at, 0, stop, np.uint8, 1)
    out = _array(target, 0, 32 * stop, f32, 4)
    for b in range(start, stop):
        factor = _E8M0[scales[b]]
        for j in range(32):
            out[np.uint64(32 * b + j)] = _E4M3[codes[np.uint64(32 * b + j)]] * factor
