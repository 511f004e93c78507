"""Every byte that a file can hold, corrupt ones included, decodes to the value that its format defines."""

import math

import pytest
import torch

from megatron_nvfp4.numerics import MXFP8, NVFP4, QuantizedTensor, reference
from megatron_nvfp4.numerics.linear import packed_linear


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    size = (8 + mantissa) * 2.0 ** (exponent - 10) if exponent else mantissa * 2.0**-9
    return math.nan if byte & 0x7F == 0x7F else -size if byte & 0x80 else size


def e8m0(byte):
    return math.nan if byte == 0xFF else 2.0 ** (byte - 127)


# The format, its codes and scales with None for the byte under test, and that byte's value.
CASES = {
    "nvfp4-scale": (NVFP4(), 0x22, None, e4m3),
    "mxfp8-code": (MXFP8(), None, 127, e4m3),
    "mxfp8-scale": (MXFP8(), 0x38, None, e8m0),
}


@pytest.mark.parametrize(("fmt", "code", "scale", "value_of"), CASES.values(), ids=CASES)
def test_every_byte_in_every_decoder(fmt, code, scale, value_of, device):
    def filled(byte, width):
        column = torch.arange(256) if byte is None else torch.full((256,), byte)
        return column.to(device, torch.uint8)[None, :, None].repeat(1, 1, width)

    codes, scales = filled(code, 32 // fmt.codes_per_byte), filled(scale, 32 // fmt.block_size)
    amax = torch.full((1,), float(fmt.ceiling), device=device) if fmt.has_outer_scale else None
    weights = QuantizedTensor(codes, scales, amax, fmt)
    decoded = [reference.dequantize(codes[0], scales[0], amax, fmt)[:, 0], weights.dequantize()[0, :, 0]]
    for rows in (1, 20, 300, 700):  # on a GPU, each takes another kernel or tiling
        first_column = torch.eye(32, dtype=torch.bfloat16, device=device)[[0] * rows]
        decoded.append(packed_linear(first_column, weights, torch.tensor([rows], device=device), None)[0])

    expected = torch.tensor([value_of(byte) for byte in range(256)]).bfloat16()
    for values in decoded:
        torch.testing.assert_close(values.cpu().bfloat16(), expected, rtol=0, atol=0, equal_nan=True)
