"""What the GPU at hand offers."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def hardware(device: torch.device) -> tuple[int, int]:
    """The major compute capability and the number of multiprocessors."""
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count


def starts_early(x: Tensor) -> bool:
    """`launch_pdl` for a kernel that begins with `await_inputs`: its launch overlaps the kernel before it."""
    return hardware(x.device)[0] >= 9


@triton.jit
def await_products() -> None:
    """After a `tl.dot` in a loop, if its left operand is in registers.

    On Hopper, Triton 3.6 lets the next round overwrite them while the tensor cores may still read them.
    """
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs() -> None:
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
