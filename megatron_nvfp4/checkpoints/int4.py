"""The symmetric INT4 of compressed-tensors, in which Kimi-K2.5's experts are published."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def int4_group(declared: Any) -> int | None:
    """The weights that share a scale, if a config's `quantization_config` declares this format alone."""
    match declared:
        case {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": dict(groups),
        }:
            match list(groups.values()):
                case [{"weights": {"num_bits": 4, "type": "int", "symmetric": True} as weights}]:
                    size, reordered = weights.get("group_size"), weights.get("actorder") in ("group", True)
                    return size if type(size) is int and size > 0 and not reordered else None
    return None


def decode_int4(packed: "Tensor", scales: "Tensor") -> "Tensor":
    """An int32 holds eight values, the first in its lowest bits, each plus 8."""
    codes = (packed[..., None] >> packed.new_tensor(range(0, 32, 4))) & 15
    values = (codes - 8).view(*scales.shape, -1).float() * scales.float()[..., None]
    return values.flatten(1).bfloat16()
