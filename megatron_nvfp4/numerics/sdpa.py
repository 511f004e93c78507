"""PyTorch's attention, without cuDNN.

PyTorch prefers cuDNN from Hopper on, which builds a plan for each new sequence length. In RL nearly every
length is new, and a plan costs as much as dozens of calls.
"""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_without_cudnn(*tensors: Tensor | None, **options: Any) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention`."""
    with sdpa_kernel(_BACKENDS):
        return scaled_dot_product_attention(*tensors, **options)  # type: ignore[arg-type]
