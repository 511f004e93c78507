"""Matrices that are packed where they lie get the bytes of their joined copies."""

import pytest
import torch

from megatron_nvfp4.numerics import MXFP8, NVFP4
from megatron_nvfp4.packing.pack import pack, pack_joined

FORMATS = [NVFP4(four_over_six="mse", e4m3_max=256), NVFP4(scaling="per_tensor", block="16x16"), MXFP8()]


@pytest.mark.parametrize("heights", [(32,), (32, 32), (96, 32, 64)], ids=str)
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_the_bytes_are_those_of_the_joined_matrices(fmt, heights, device):
    torch.manual_seed(0)
    joined = (torch.randn(6, sum(heights), 64) * torch.rand(6, sum(heights), 1)).bfloat16().to(device)
    joined[1], joined[2, -1, 0], joined[3, 0, 0] = 0, torch.nan, torch.inf
    unaligned = joined.new_empty(joined[4].numel() + 1)[1:].view_as(joined[4]).copy_(joined[4])
    matrices = [*joined[:4], unaligned, joined[5].T.contiguous().T]
    for count in (1, len(matrices)):
        pieces = [piece for one in matrices[:count] for piece in one.split(heights)]
        found, expected = pack_joined(pieces, len(heights), fmt), pack(joined[:count], fmt)
        assert found.keys() == expected.keys()
        for field, stack in expected.items():
            assert found[field].view(torch.uint8).equal(stack.view(torch.uint8)), field
