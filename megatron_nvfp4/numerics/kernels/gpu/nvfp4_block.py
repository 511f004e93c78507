"""Encodes one NVFP4 block. Each thread runs this for its own block, branches included.

The exact Four Over Six error costs a division an element, so a cheap estimate decides first and
the definition is evaluated only where the estimate cannot be trusted: 1 Gaussian block in 3,000.

Why that is exact. Let u = 2^-24, z = |x|·G for each element and Z the block's largest z. While
no element saturates, its code-times-scale p is within 0.2·Z of z. The estimate's difference is
z(1 + 4u) - p and the definition's, in the same unit, is (z - p(1 + 3u))(1 + u), so they are less
than 8u·Z apart. With the roundings of both sums, the two candidates' errors move by less than
98u·Z together (root of the summed squares) or 456u·Z (summed magnitudes). The margins below are
256u·Z and 1024u·Z. The range allowed for the amax keeps the definition's squares from
overflowing, and what they lose to underflow below u·Z. It also keeps every division that matters
far from overflow and underflow. Any NaN fails a comparison.
"""

import triton
import triton.language as tl

from megatron_nvfp4.numerics.kernels.gpu.division import quotient, reciprocal
from megatron_nvfp4.numerics.kernels.gpu.minifloat import (
    e2m1_nibble,
    e2m1_signs,
    e2m1_word,
    pair_of,
    round_e2m1,
    round_e4m3,
)
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add

PLAIN, MAE, MSE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def encode_block(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor,
    x4: tl.tensor, x5: tl.tensor, x6: tl.tensor, x7: tl.tensor,
    x8: tl.tensor, x9: tl.tensor, x10: tl.tensor, x11: tl.tensor,
    x12: tl.tensor, x13: tl.tensor, x14: tl.tensor, x15: tl.tensor,
    peak: tl.tensor, amax: tl.tensor, ceiling: tl.tensor, error: tl.tensor, fast_error: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The E4M3 scale's value and two words of codes. The last three arguments are constants."""
    x = (x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15)
    if error == PLAIN:
        scale, low, high = _by_definition(x, peak, amax, ceiling, error, fast_error)
    else:
        scale, low, high, trusted = _by_estimate(x, peak, amax, ceiling, error)
        if not trusted:
            scale, low, high = _by_definition(x, peak, amax, ceiling, error, fast_error)
    return scale, low, high


@triton.jit
def _by_estimate(
    x: tl.tuple, peak: tl.tensor, amax: tl.tensor, ceiling: tl.tensor, error: tl.tensor
) -> tl.tuple:
    encode = tl.where(amax > 0, quotient(ceiling, amax, reciprocal(amax)), 1.0)
    decode = reciprocal(encode)
    target = quotient(peak, 6.0, 1 / 6) * encode
    scale6, scale4 = round_e4m3(target), round_e4m3(target * 1.5)
    # The reciprocal of a zero scale is NaN here, which the minimum drops.
    factor6 = tl.minimum(reciprocal(scale6 * decode), FLOAT32_MAX)
    factor4 = tl.minimum(reciprocal(scale4 * decode), FLOAT32_MAX)
    distance6, pairs6 = _estimate(x, factor6, error)
    distance4, pairs4 = _estimate(x, factor4, error)
    gain = distance6 * scale6 - distance4 * scale4
    pairs: tl.tuple = ()
    for j in tl.static_range(8):
        pairs += (tl.where(gain > 0, pairs4[j], pairs6[j]),)
    low, high = e2m1_word(pairs, 0) | e2m1_signs(x, 0), e2m1_word(pairs, 4) | e2m1_signs(x, 8)

    margin = (peak * encode) * tl.where(error == MSE, 2.0**-16, 2.0**-14)
    ordinary = ((amax >= 2.0**-28) & (amax <= 2.0**50)) | (amax == 0)
    clear = (scale6 == scale4) | ((tl.abs(gain) > margin) & (amax != 0))
    return tl.where(gain > 0, scale4, scale6), low, high, ordinary & clear & (peak * factor6 < 7.0)


@triton.jit
def _by_definition(
    x: tl.tuple, peak: tl.tensor, amax: tl.tensor, ceiling: tl.tensor, error: tl.tensor, fast_error: tl.tensor
) -> tl.tuple:
    if peak != peak:
        # The amax keeps a NaN; a block's scale skips it.
        peak = 0.0
        for j in tl.static_range(16):
            peak = tl.maximum(peak, tl.abs(x[j]))
    encode = tl.minimum(tl.div_rn(ceiling, amax), FLOAT32_MAX)
    encode = tl.where((amax > 0) & (encode > 0), encode, 1.0)
    decode = tl.div_rn(1.0, encode)
    if error == PLAIN:
        scale = round_e4m3(peak * (encode * (1 / 6)))
    else:
        target = tl.div_rn(peak, 6.0) * encode
        scale6, scale4 = round_e4m3(target), round_e4m3(target * 1.5)
        error6 = _defined_error(x, scale6, _factor(scale6, decode), amax, encode, ceiling, error, fast_error)
        error4 = _defined_error(x, scale4, _factor(scale4, decode), amax, encode, ceiling, error, fast_error)
        scale = tl.where(error4 < error6, scale4, scale6)
    low, high = _encode(x, _factor(scale, decode))
    return scale, low, high


@triton.jit
def _factor(scale: tl.tensor, decode: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(1.0, scale * decode), FLOAT32_MAX)


@triton.jit
def _saturate(y: tl.tensor) -> tl.tensor:
    """The nearest E2M1 magnitude. NaN becomes 6."""
    return round_e2m1(tl.minimum(tl.abs(y), 6.0))


@triton.jit
def _encode(x: tl.tuple, factor: tl.tensor) -> tl.tuple:
    # The multiplication clears the sign of a NaN.
    y = [value * factor for value in x]
    low, high = e2m1_signs(y, 0), e2m1_signs(y, 8)
    for j in tl.static_range(8):
        low += e2m1_nibble(_saturate(y[j]), j)
        high += e2m1_nibble(_saturate(y[j + 8]), j)
    return low, high


@triton.jit
def _estimate(x: tl.tuple, factor: tl.tensor, error: tl.tensor) -> tl.tuple:
    """For elements that land below 7: the norm of their distances to the grid, and `e2m1_word`'s pairs."""
    total = 0.0
    values: tl.tuple = ()
    for j in tl.static_range(16):
        size = tl.abs(x[j]) * factor
        rounded = round_e2m1(size)
        distance = size - rounded
        total = tl.where(error == MSE, tl.fma(distance, distance, total), total + tl.abs(distance))
        values += (rounded,)
    pairs: tl.tuple = ()
    for j in tl.static_range(8):
        pairs += (pair_of(values[j + j // 4 * 4], values[j + j // 4 * 4 + 4]),)
    return tl.where(error == MSE, tl.sqrt(total), total), pairs


@triton.jit
def _defined_error(
    x: tl.tuple, scale: tl.tensor, factor: tl.tensor, amax: tl.tensor, encode: tl.tensor,
    ceiling: tl.tensor, error: tl.tensor, fast_error: tl.tensor,
) -> tl.tensor:  # fmt: skip
    total = 0.0
    for j in tl.static_range(16):
        size = tl.abs(x[j])
        product = product_to_add(_saturate(x[j] * factor), scale)
        fast = product - product_to_add(size, encode)
        difference = tl.where(fast_error, fast, tl.div_rn(product * amax, ceiling) - size)
        total += tl.where(error == MSE, product_to_add(difference, difference), tl.abs(difference))
    return total
