"""Compares a GPU's gated delta kernels with the CPU's. A fault that both sides share would leave no gap."""

from functools import cache

import torch
from torch import Tensor

from megatron_nvfp4.decoder.gated_delta import DeltaHeads, DeltaWeights, gated_delta
from megatron_nvfp4.errors import RunError
from megatron_nvfp4.numerics.bitwise.gated_delta import gated_norm
from megatron_nvfp4.trainer.bitwise.batch import whole_batch

# The second is so long that a program of the convolution takes several tiles.
_LENGTHS = [3, 300]
# Two right results differ only where one rounds to the next BF16 number, and that is at most 2^-7 away.
_TOLERANCE = 2.0**-7


@cache
@torch.no_grad()
def require_cpu_values(heads: DeltaHeads, taps: int, device: torch.device) -> None:
    found, expected = _sample(heads, taps, device).cpu(), _sample(heads, taps, torch.device("cpu"))
    error = float((found - expected).norm() / expected.norm())
    if not error < _TOLERANCE:
        raise RunError(
            f"Bitwise mode's gated delta kernels are wrong on {device}: their relative error is {error:.1e}, "
            f"and the limit is {_TOLERANCE:.1e}. Turn bitwise off."
        )


def _sample(heads: DeltaHeads, taps: int, device: torch.device) -> Tensor:
    """A layer of two key heads, whose value heads forget within one to a thousand tokens."""
    generator, rows, count = torch.Generator().manual_seed(0), sum(_LENGTHS), 2 * heads.sharing
    channels = 4 * heads.key_width + count * heads.value_width

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)

    log_rate = torch.linspace(-7, 0, count, device="cpu").to(device)
    weights = DeltaWeights(normal(channels, 1, taps), log_rate, normal(count))
    x, write, forget = normal(rows, channels + 2 * count).split([channels, count, count], 1)
    mixed = gated_delta(x, write, forget, weights, heads, whole_batch(_LENGTHS, 1, device), 0)
    return gated_norm(mixed, normal(*mixed.shape), normal(heads.value_width), 1e-6).float()
