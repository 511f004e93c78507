"""Sums whose order is written out. That of `tl.sum` follows a layout, which any Triton release may change."""

import triton
import triton.language as tl


@triton.jit
def sum_by_neighbours(x: tl.tensor) -> tl.tensor:
    """Of each row, as a column. It moves the least data where a thread holds consecutive elements."""
    for _ in tl.static_range(_halvings(x.shape[1])):
        x = tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2)
    return x


@triton.jit
def sum_by_halves(x: tl.tensor) -> tl.tensor:
    """The same, for the result of a `tl.dot`, where a thread holds every eighth pair."""
    for _ in tl.static_range(_halvings(x.shape[1])):
        x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x


@triton.jit
def product_to_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounded before it is added. For Blackwell, Triton 3.6 fuses the two despite `enable_fp_fusion`."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


@triton.constexpr_function
def _halvings(width: int) -> int:
    return width.bit_length() - 1
