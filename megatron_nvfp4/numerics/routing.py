"""A layer of routed experts for a sampler: sort the tokens, run the trainer's block, add the results."""

import torch
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import Format
from megatron_nvfp4.numerics import matmul, operators
from megatron_nvfp4.numerics.quantizer import QuantizedTensor


def routed_experts(
    hidden: Tensor,
    chosen: Tensor,
    probs: Tensor,
    fc1: QuantizedTensor | Tensor,
    fc2: QuantizedTensor | Tensor,
    fc1_activations: Format | None,
    fc2_activations: Format | None,
) -> Tensor:
    """`chosen` and `probs` are [tokens, top k]. A choice of -1 is another rank's expert, and is not computed.

    A token's results are added in float32, in the order of their experts, and rounded once.
    """
    return operators.add_rows(
        *expert_results(hidden, chosen, probs, fc1, fc2, fc1_activations, fc2_activations)
    )


def expert_results(
    hidden: Tensor,
    chosen: Tensor,
    probs: Tensor,
    fc1: QuantizedTensor | Tensor,
    fc2: QuantizedTensor | Tensor,
    fc1_activations: Format | None,
    fc2_activations: Format | None,
) -> tuple[Tensor, Tensor]:
    """What `routed_experts` adds: the results, and each choice's row among them, or -1."""
    if chosen.shape != probs.shape or chosen.ndim != 2 or len(chosen) != len(hidden):
        raise InputError(
            f"{len(hidden)} tokens need experts and probabilities of one shape, [tokens, top k], but "
            f"these are {tuple(chosen.shape)} and {tuple(probs.shape)}."
        )
    if not hidden.device == chosen.device == probs.device:
        raise InputError(
            f"The tokens are on {hidden.device}; move their experts and probabilities there too."
        )
    hidden, formats = hidden.detach(), (fc1_activations, fc2_activations)
    if (
        isinstance(fc1, QuantizedTensor)
        and isinstance(fc2, QuantizedTensor)
        and _fuses(hidden, fc1, fc2, formats)
    ):
        keys = map(operators.optional_key, formats)
        return operators.packed_experts(
            hidden, chosen, probs, *matmul.packed_parts(fc1), *matmul.packed_parts(fc2), *keys
        )
    counts, tokens, row_probs, rows = operators.sort_by_expert(chosen, probs, fc1.shape[0])
    x, _ = matmul.forward_product(
        hidden.index_select(0, tokens), None, fc1, counts, fc1_activations, spare_rows=True
    )
    x, _ = matmul.forward_product(x, row_probs, fc2, counts, fc2_activations, spare_rows=True)
    return x, rows


def _fuses(
    hidden: Tensor, fc1: QuantizedTensor, fc2: QuantizedTensor, formats: tuple[Format | None, Format | None]
) -> bool:
    """What does not fit together takes the separate operators, whose checks name the fault."""
    if hidden.ndim != 2 or len(fc2.shape) != 3:
        return False
    experts, _, width = fc2.shape
    return (
        hidden.dtype == torch.bfloat16
        and hidden.shape[1] % 32 == width % 32 == 0
        and fc1.shape == (experts, 2 * width, hidden.shape[1])
        and all(
            weights.codes.device == hidden.device
            and (weights.amax is None or weights.amax.numel() == experts)
            and (fmt is None or (type(fmt) is type(weights.format) and not fmt.scales_whole_tensor))
            for weights, fmt in zip((fc1, fc2), formats, strict=True)
        )
    )
