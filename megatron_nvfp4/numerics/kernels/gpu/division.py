"""The steps of the GPU's own correctly rounded division, without its branch for extreme exponents."""

import triton
import triton.language as tl


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    guess = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return tl.fma(guess, tl.fma(-x, guess, 1.0), guess)


@triton.jit
def quotient(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """`inverse` is the divisor's correctly rounded reciprocal."""
    guess = x * inverse
    return tl.fma(inverse, tl.fma(guess, -divisor, x), guess)
