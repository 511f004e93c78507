"""E2M1, E4M3 and E8M0 conversions inside kernels, for every GPU since sm_80."""

import triton
import triton.language as tl

# `e2m1_pair` yields values times 2^-126 and the scale pairs times 2^119, the most that BF16 holds.
PAIR_GAIN = tl.constexpr(128.0)


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.uint32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def round_e4m3(size: tl.tensor) -> tl.tensor:
    """The nearest E4M3 value to a magnitude, as float32. NaN becomes 448."""
    size = tl.minimum(size, 448.0)
    # Adding 2^20 times the power of two below leaves three bits after the leading one.
    power = tl.maximum(float_of(bits_of(size) & 0x7F800000), 2.0**-6)
    return tl.fma(power, -(2.0**20), tl.fma(power, 2.0**20, size))


@triton.jit
def e4m3_byte(rounded: tl.tensor) -> tl.tensor:
    # This scaling lines E4M3's subnormals up with float32's.
    return bits_of(rounded * 2.0**-120) >> 20


@triton.jit
def decode_e4m3(encoded: tl.tensor) -> tl.tensor:
    bits = (encoded.to(tl.int8, bitcast=True).to(tl.int32) << 20).to(tl.uint32, bitcast=True) & 0x87F00000
    value = float_of(bits) * 2.0**120
    return tl.where(tl.abs(value) > 448.0, float("nan"), value)


@triton.jit
def decode_e8m0(encoded: tl.tensor) -> tl.tensor:
    bits = encoded.to(tl.uint32) << 23
    return float_of(tl.where(encoded == 255, 0x7FC00000, tl.maximum(bits, 0x400000)).to(tl.uint32))


@triton.jit
def round_e2m1(size: tl.tensor) -> tl.tensor:
    """The nearest E2M1 value to a magnitude below 7, as float32, with ties to the even code."""
    # Beside 2^22 times its own size, a number keeps one bit after the leading one. Below 2 the
    # grid's step no longer shrinks.
    beside = tl.maximum(size, 1.5)
    return tl.fma(beside, 2.0**22, tl.fma(beside, -(2.0**22), size))


@triton.jit
def e2m1_nibble(rounded: tl.tensor, position: tl.constexpr) -> tl.tensor:
    """The code of a rounded magnitude, as nibble `position` of a word."""
    # This scaling lines E2M1's subnormal up with float32's, and leaves the code in bits 22 to 24.
    bits = bits_of(rounded * 2.0**-126)
    return bits >> (22 - 4 * position) if position < 6 else bits << (4 * position - 22)


@triton.jit
def e2m1_signs(values: tl.tuple, first: tl.constexpr) -> tl.tensor:
    """The sign bits of the eight codes from `first` on."""
    signs = bits_of(values[first + 7]) >> 28
    for j in tl.static_range(1, 8):
        signs = (signs << 4) | (bits_of(values[first + 7 - j]) >> 28)
    return signs & 0x88888888


@triton.jit
def decode_e2m1(nibble: tl.tensor) -> tl.tensor:
    # The two copies put the magnitude at float32's smallest exponents and the sign in its place.
    return float_of((nibble * 0x10400000) & 0x81C00000) * 2.0**126


# A pair is two BF16 numbers in one word, which one instruction multiplies.


@triton.jit
def multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    negative_zeros = tl.full(a.shape, 0x80008000, tl.uint32)
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, negative_zeros], tl.uint32, True, 1
    )


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four nibbles picks one of the eight bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
    )


@triton.jit
def pair_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Of two float32 numbers that BF16 holds exactly."""
    return pick_bytes(bits_of(low), bits_of(high), tl.full(low.shape, 0x7632, tl.uint32))


@triton.jit
def e2m1_word(pairs: tl.tuple, first: tl.constexpr) -> tl.tensor:
    """The codes of eight rounded magnitudes. Pair `first + j` holds those for nibbles j and j + 4."""
    # As in `e2m1_nibble`; the codes land in bits 6 to 8 of each half.
    codes: tl.tuple = ()
    for j in tl.static_range(4):
        codes += (times_power_of_two(pairs[first + j], -126),)
    return ((codes[0] + codes[1] * 16) >> 6) + codes[2] * 4 + codes[3] * 64


@triton.jit
def e2m1_pair(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The two codes in byte `index` of a word."""
    nibbles = (pick_bytes(word, tl.zeros_like(word), 0x4440 + index) * 0x1001) & 0x000F000F
    return (nibbles * 0x1040) & 0x81C081C0


@triton.jit
def e2m1_apart(word: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """`e2m1_pair` of nibbles `index` and `index + 4`, which takes fewer instructions."""
    nibbles = (word >> index // 2 * 8) & (0x000F000F << index % 2 * 4)
    return (nibbles * (0x1040 >> index % 2 * 4)) & 0x81C081C0


@triton.jit
def e2m1_all_apart(word: tl.tensor) -> tl.tuple:
    """`e2m1_apart` for each index. Every two share the work of moving the signs away from the magnitudes."""
    low, high = _pick_bits(word << 6, word, 0xFF00FF00), _pick_bits(word, word >> 6, 0xFE00FE00)
    return (low << 6) & 0x81C081C0, (low << 2) & 0x81C081C0, (high << 4) & 0x81C081C0, high & 0x81C081C0


@triton.jit
def _pick_bits(inside: tl.tensor, outside: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    operands = [inside, outside, tl.full(inside.shape, MASK, tl.uint32)]
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", operands, tl.uint32, True, 1
    )


@triton.jit
def e4m3_pair(word: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The E4M3 values in two bytes of a word."""
    zeros = tl.zeros_like(word)
    if tl.target_info.cuda_capability_geq(8, 9):
        pair = tl.inline_asm_elementwise(
            """{.reg .b16 a, b; .reg .b32 both; .reg .f32 x, y;
            cvt.u16.u32 a, $1; cvt.rn.f16x2.e4m3x2 both, a; mov.b32 {a, b}, both;
            cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 $0, y, x;}""",
            "=r,r", [pick_bytes(word, zeros, zeros + first + second * 0x10)], tl.uint32, True, 1,
        )  # fmt: skip
    else:
        both = pick_bytes(word, zeros, zeros + 0x4040 + first + second * 0x100)
        size = both & 0x007F007F
        # Only the size of a NaN, 0x7F, carries into bit 7.
        nans = ((size + 0x00010001) & 0x00800080) * 0xFF
        pair = times_power_of_two((size * 16) | ((both - size) * 256) | nans, 120)
    return pair


@triton.jit
def scale_pair(encoded: tl.tensor) -> tl.tensor:
    """An E4M3 block scale that the quantizer has just made, so neither negative nor NaN, twice."""
    return two_scales(encoded.to(tl.uint32) * 0x10001)


@triton.jit
def two_scales(halves: tl.tensor) -> tl.tensor:
    """`scale_pair` of the two such bytes that a word's halves hold."""
    return times_power_of_two(times_power_of_two(halves * 16, 120), 119)


@triton.jit
def stored_scale_pair(encoded: tl.tensor) -> tl.tensor:
    """`scale_pair` for any byte, since a file may hold a corrupt one."""
    if tl.target_info.cuda_capability_geq(8, 9):
        value = encoded.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32) * 2.0**119
        pair = pair_of(value, value)
    else:
        pair = times_power_of_two(e4m3_pair(encoded.to(tl.uint32), 0, 0), 119)
    return pair


@triton.jit
def times_power_of_two(pairs: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    return multiply_pairs(pairs, tl.full(pairs.shape, (127 + exponent) * 0x00800080, tl.uint32))


@triton.jit
def unpair(pairs: tl.tensor) -> tl.tensor:
    """The BF16 numbers, along a new last dimension."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
