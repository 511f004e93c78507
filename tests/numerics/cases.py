"""Formats, hard inputs and comparisons that the numerics tests and benchmarks/exactness.py share."""

from itertools import product

import torch

from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import MXFP8, NVFP4, reference
from megatron_nvfp4.numerics.routing import routed_experts

WEIGHTS = NVFP4(four_over_six="mse", e4m3_max=256)
TOKENS = NVFP4(scaling="per_token", four_over_six="mse", e4m3_max=256)
NUMERICS = {
    "nvfp4-rl": LinearNumerics(weights=WEIGHTS, activations=TOKENS),
    "naive": LinearNumerics(weights=NVFP4(), activations=NVFP4(), backward="high_precision"),
    "w4a16": LinearNumerics(weights=WEIGHTS),
    "mxfp8": LinearNumerics(weights=MXFP8(), activations=MXFP8()),
    "bf16": LinearNumerics(),
}
FORMATS = [MXFP8(), NVFP4(), NVFP4(scaling="per_token")] + [
    NVFP4(scaling=scaling, four_over_six=error, fast_error=fast, e4m3_max=top)
    for scaling, error, fast, top in product(
        ("per_tensor", "per_token"), ("mae", "mse"), (False, True), (256, 448)
    )
]


def name_of(fmt):
    if isinstance(fmt, MXFP8):
        return "mxfp8"
    return f"{fmt.scaling}-{fmt.four_over_six or 'plain'}{'-fast' * fmt.fast_error}-{fmt.e4m3_max}"


def hard_inputs(rows, width, dtype, device):
    """Matrices by name, from the current random state."""

    def normal(*shape):
        return torch.randn(*(shape or (rows, width)), device=device)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape or (rows, width), device=device)

    def per_block(values):
        return values.repeat_interleave(16, dim=1)

    info = torch.finfo(dtype)
    lowest, highest = (-24, 14) if dtype == torch.float16 else (-149, 126)
    yield "gaussian", normal().to(dtype)
    yield "heavy tails", (normal() * normal().mul(2).exp()).to(dtype)
    yield "every row scale", (normal() * torch.exp2(integers(lowest, highest, rows, 1))).to(dtype)
    yield (
        "every block scale",
        (normal() * per_block(torch.exp2(integers(-22, 1, rows, width // 16)))).to(dtype),
    )
    yield "subnormal", (normal() * info.tiny / 4).to(dtype)
    yield "huge", (normal().clamp(-4, 4) * (info.max / 4)).to(dtype)
    # Few distinct values put elements on rounding ties and give both candidates equal errors.
    coarse = integers(-24, 25) * per_block(integers(1, 9, rows, width // 16)) / 8
    yield "ties", coarse.to(dtype)
    yield "near ties", (coarse * (1 + integers(-2, 3) * info.eps)).to(dtype)
    yield "sparse", (normal() * (integers(0, 12) == 0)).to(dtype)
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf], device=device)
    yield "not finite", torch.where(integers(0, width) == 0, special[integers(0, 4)], normal()).to(dtype)
    yield "any bits", integers(0, 256, rows, width * info.bits // 8).to(torch.uint8).view(dtype)


def by_reference(x, fmt):
    """Codes, scales and amax, with nothing from the fast paths."""
    if isinstance(fmt, MXFP8):
        return *reference.quantize_mxfp8(x), None
    amax = x.float().abs().amax(1)
    amax = amax if fmt.scaling == "per_token" else amax.amax(0, keepdim=True)
    return *reference.quantize_nvfp4(x, amax.expand(len(x)), fmt), amax


def same_bits(a, b):
    """Zeros must agree in sign; one NaN is as good as another."""
    if a is None or b is None:
        return a is b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b)
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())


def matches_reference(q, x):
    return all(map(same_bits, (q.codes, q.scales, q.amax), by_reference(x, q.format)))


def relative_error(got, expected):
    got, expected = got.detach().double(), expected.detach().double()
    return float((got - expected).norm() / expected.norm())


def make_weights(experts, outputs, inputs, device, dtype=torch.bfloat16):
    """Allocated apart, as Megatron's are, and each with its own magnitude."""
    return [
        (torch.randn(outputs, inputs, device=device) * (1 + expert % 3) / inputs**0.5)
        .to(dtype)
        .requires_grad_()
        for expert in range(experts)
    ]


def sampled_block(x, stacks, counts, probs, activations):
    """`routed_experts` on rows that are sorted by expert, each with one choice."""
    rows = torch.arange(len(x), device=x.device)
    chosen = (rows[:, None] >= counts.to(x.device).cumsum(0)).sum(1, keepdim=True)
    return routed_experts(x, chosen, probs.detach().reshape(-1, 1), *stacks, activations, activations)


def make_block(routing, device, hidden=64, width=96):
    x = torch.randn(sum(routing), hidden, device=device).bfloat16().requires_grad_()
    fc1, fc2 = (
        make_weights(len(routing), 2 * width, hidden, device),
        make_weights(len(routing), hidden, width, device),
    )
    return (
        x,
        fc1,
        fc2,
        torch.tensor(routing, device=device),
        torch.rand(len(x), device=device, requires_grad=True),
    )
