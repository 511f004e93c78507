"""Qwen3-30B-A3B's expert block under `nvfp4-rl` on a GPU, against PyTorch's BF16 grouped GEMM.

The baseline has every advantage: stacked weights, ready offsets and our fused SwiGLU. Ours is
what the trainer and the sampler call; in training it quantizes its weights on every call.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import grouped_mm

from benchmarks.measure import TOKENS, WEIGHTS, Report, gpu_name, race
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.numerics import MXFP8
from megatron_nvfp4.numerics.experts import expert_block, weighted_swiglu
from megatron_nvfp4.numerics.linear import grouped_linear
from megatron_nvfp4.numerics.matmul import forward_product
from megatron_nvfp4.numerics.quantizer import quantize_experts

EXPERTS, TOP, HIDDEN, WIDTH = 128, 8, 2048, 768
RECIPE = LinearNumerics(weights=WEIGHTS, activations=TOKENS)
BASELINE = "BF16 grouped GEMM"
# A graph holds this many routings, so that no weight is still in the cache from its last use.
ROUTINGS = 16


def normal(*shape, deviation=1.0):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * deviation


def routed(tokens):
    chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP).indices
    counts = torch.bincount(chosen.flatten(), minlength=EXPERTS)
    probs = torch.rand(tokens * TOP, device="cuda") * (2 / TOP)
    return normal(tokens * TOP, HIDDEN), counts, probs, counts.cumsum(0).int()


def baseline(x, fc1, fc2, offsets, probs):
    return grouped_mm(weighted_swiglu(grouped_mm(x, fc1.mT, offs=offsets), probs), fc2.mT, offs=offsets)


def as_graph(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def random_stacks():
    return normal(EXPERTS, 2 * WIDTH, HIDDEN, deviation=0.02), normal(EXPERTS, HIDDEN, WIDTH, deviation=0.02)


def training_passes(stacks, tokens):
    x, counts, probs, offsets = routed(tokens)
    inputs, grad = [x.requires_grad_(), probs.requires_grad_()], normal(*x.shape)
    stacks = [stack.detach().requires_grad_() for stack in stacks]
    fc1, fc2 = ([matrix.detach().clone().requires_grad_() for matrix in stack] for stack in stacks)

    def ours(numerics, packed=(None, None)):
        out = expert_block(x, fc1, fc2, counts, probs, numerics, numerics, packed=packed)
        torch.autograd.grad(out, inputs + fc1 + fc2, grad)

    def theirs():
        torch.autograd.grad(baseline(x, *stacks, offsets, probs), inputs + stacks, grad)

    reused = [quantize_experts(weights, WEIGHTS) for weights in (fc1, fc2)]
    return {
        BASELINE: theirs,
        "nvfp4-rl": partial(ours, RECIPE),
        "nvfp4-rl, weights reused": partial(ours, RECIPE, reused),
        "mxfp8": partial(ours, LinearNumerics(weights=MXFP8(), activations=MXFP8())),
        "bf16": partial(ours, LinearNumerics()),
    }


def training(report, stacks, tokens, graphs):
    contenders = training_passes(stacks, tokens)
    ms = race({name: as_graph(call) if graphs else call for name, call in contenders.items()})
    for name in list(ms)[1:]:
        work = f"{tokens} tokens{', CUDA graphs' * graphs}, {name}"
        report.add("Forward and backward", work, ms[name], BASELINE, ms[BASELINE])


def sampling(report, stacks, tokens):
    batches = [routed(tokens) for _ in range(ROUTINGS)]

    def graph(block):
        return as_graph(lambda: [block(*batch) for batch in batches])

    def ours(weights, fmt):
        @torch.no_grad()
        def block(x, counts, probs, _):
            hidden, _ = forward_product(x, None, weights[0], counts, fmt)
            return forward_product(hidden, probs.reshape(-1), weights[1], counts, fmt)[0]

        return graph(block)

    four, eight = ([quantize_experts(stack.unbind(), fmt) for stack in stacks] for fmt in (WEIGHTS, MXFP8()))
    ms = race(
        {
            BASELINE: graph(lambda x, _, probs, offsets: baseline(x, *stacks, offsets, probs)),
            "nvfp4-rl": ours(four, TOKENS),
            "mxfp8": ours(eight, MXFP8()),
        },
        calls=2,
    )
    for name in list(ms)[1:]:
        work = f"{tokens} token{'s' * (tokens > 1)}, {name}"
        report.add("Packed forward", work, ms[name] / ROUTINGS, BASELINE, ms[BASELINE] / ROUTINGS)


def saved_inputs(stacks, tokens):
    _, counts, _, _ = routed(tokens)
    inputs = [normal(tokens * TOP, stack.shape[2]).requires_grad_() for stack in stacks]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        for x, stack in zip(inputs, stacks, strict=True):
            grouped_linear(x, stack.unbind(), counts, RECIPE)
    kept = sum(t.untyped_storage().nbytes() for t in saved if len(t) == tokens * TOP)
    print(f"Input saved for backward: {kept / sum(x.nbytes for x in inputs):.4f}x BF16's bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    report = Report(gpu_name(), parser.parse_args().json)
    torch.manual_seed(0)
    stacks = random_stacks()
    for tokens in (1, 16, 64, 512):
        sampling(report, stacks, tokens)
    for tokens, graphs in ((32768, False), (8192, False), (8192, True)):
        training(report, stacks, tokens, graphs)
    saved_inputs(stacks, 32768)


if __name__ == "__main__":
    main()
