"""Finds this GPU's fastest tilings for the experts' products, among those that give the same bits."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench_cudagraph

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.formats import MXFP8, NVFP4, Format, LinearNumerics
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling
from megatron_nvfp4.numerics.kernels.gpu.tilings import NARROW, VERSION, tilings, tuned_file
from megatron_nvfp4.numerics.matmul import weight_gradient
from megatron_nvfp4.numerics.quantizer import QuantizedTensor, quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts

# Qwen3-30B-A3B's experts.
_EXPERTS, _TOP, _HIDDEN, _WIDTH = 128, 8, 2048, 768
_TIMED = LinearNumerics(weights=NVFP4(), activations=NVFP4(scaling="per_token"))
_CHECKED = _TIMED, LinearNumerics(weights=NVFP4()), LinearNumerics(weights=MXFP8(), activations=MXFP8())
_BF16 = LinearNumerics()
_SMALL = [
    Tiling(16, columns, depth, 4, stages) for columns, depth, stages in product((64, 128), (128, 256), (3, 4))
]
_LARGE = [Tiling(*shape, stages) for shape, stages in product(
    [(64, 128, 64, 4), (64, 128, 128, 4), (128, 128, 64, 4), (128, 128, 64, 8), (128, 256, 64, 8)], (3, 4)
)]  # fmt: skip
_MEDIUM = [tiling._replace(rows=32) for tiling in _SMALL]
CANDIDATES = {"token": _SMALL, "decode": _SMALL, "group": _MEDIUM} | dict.fromkeys(
    ("batch", "prefill", "wide"), _LARGE
)


def tune(device: torch.device) -> Iterator[tuple[str, Tiling, float]]:
    """Yields each job's winner and its speed over the earlier tiling's, and at the end stores them."""
    chosen = tilings(device)
    weights = cache(partial(_weights, device))
    for job, candidates in CANDIDATES.items():
        tokens = int(NARROW.get(job, 4 * NARROW["prefill"]) * _EXPERTS / _TOP / 2)
        x = torch.randn(tokens, _HIDDEN, device=device).bfloat16()
        probs, experts = torch.rand(tokens, _EXPERTS, device=device).topk(_TOP)
        layers = [
            partial(
                routed_experts, x, experts, probs, *weights(one.weights), one.activations, one.activations
            )
            for one in ((_BF16, *_CHECKED) if job == "wide" else _CHECKED)  # the first is timed
        ]
        earlier, expected = chosen[job], [layer() for layer in layers]
        times = {
            tiling: _time(chosen, job, tiling, layers[0]) for tiling in dict.fromkeys([earlier, *candidates])
        }
        for tiling in sorted(times, key=times.__getitem__):
            chosen[job] = tiling
            if _repeats(layers, expected, x):
                break
        else:
            raise RunError(
                f"No tiling for '{job}' gives the same bits twice on this GPU. Nothing was stored."
            )
        yield job, chosen[job], times[earlier] / times[chosen[job]]
    file = tuned_file(device)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, json.dumps({"version": VERSION, "tilings": chosen}))


def _weights(
    device: torch.device, fmt: Format | None
) -> tuple[QuantizedTensor | Tensor, QuantizedTensor | Tensor]:
    shapes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    stacks = ([torch.randn(shape, device=device).bfloat16()] * _EXPERTS for shape in shapes)
    fc1, fc2 = (quantize_experts(stack, fmt) if fmt else torch.stack(stack) for stack in stacks)
    return fc1, fc2


def _time(chosen: dict[str, Tiling], job: str, tiling: Tiling, layer: Callable[[], Tensor]) -> float:
    chosen[job] = tiling
    try:
        return do_bench_cudagraph(layer, return_mode="median")
    except OutOfResources:
        return float("inf")


def _repeats(layers: list[partial[Tensor]], expected: list[Tensor], x: Tensor) -> bool:
    """Every kernel that takes the tiling must also fit in shared memory."""
    try:
        weight_gradient(x, x, torch.tensor([len(x)]))
        return all(torch.equal(layer(), bits) for layer, bits in zip(layers * 3, expected * 3, strict=True))
    except OutOfResources:
        return False
