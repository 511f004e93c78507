"""`probe`'s KL from BF16 for each recipe, and its ratio to the first one's, with a standard error.

    python -m benchmarks.cache_quality MODEL TEXT --windows 8 --window-tokens 512

It makes only those of the probe's passes that this figure needs, which is about a quarter.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.study.probe.measure import open_model
from megatron_nvfp4.study.probe.predictions import compare
from megatron_nvfp4.study.probe.request import Request, read_request
from megatron_nvfp4.study.probe.sweeps import reference_states, run_variants
from megatron_nvfp4.study.probe.variants import UNQUANTIZED, Variant
from megatron_nvfp4.trainer.cpu import float32_products

# Neighbouring tokens err together, so the standard error takes runs of this many as its samples.
RUN = 128


def kl_of_runs(request: Request) -> dict[str, Tensor]:
    """Each run's share of the KL, so that they add up to it."""
    model, windows, _ = open_model(request)
    bf16, shares = Variant((UNQUANTIZED,) * model.depth), []
    pairs = [(bf16, Variant.of(plan)) for plan in request.plans.values()]
    with float32_products() if model.device.type == "cpu" else nullcontext():
        reference = reference_states(model, windows, lambda layers, _: layers)
        outputs = run_variants(model, reference, None, pairs, (), lambda layers, _: layers).outputs
        head = model.head()
        for index in range(len(windows)):
            for start in range(0, windows.shape[1] - 1, RUN):
                run = slice(index, index + 1), slice(start, start + RUN + 1)
                _, found = compare(head, {one: out[run] for one, out in outputs.items()}, windows[run], pairs)
                weight = windows[run][:, 1:].numel() / windows[:, 1:].numel()
                shares.append([found[pair].kl * weight for pair in pairs])
    return dict(zip(request.plans, torch.tensor(shares, dtype=torch.float64).T, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--recipe", nargs="+", default=["nvfp4-rl", "nvfp4-rl-kv8", "nvfp4-rl-kv4"])
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=512)
    args = parser.parse_args()
    sizes = {"windows": args.windows, "window_tokens": args.window_tokens}
    found = kl_of_runs(read_request(args.model, args.recipe, args.text, **sizes))
    first = next(iter(found.values()))
    for name, shares in found.items():
        ratio = shares.sum() / first.sum()
        error = (shares - ratio * first).std() * len(first) ** 0.5 / first.sum()
        print(f"{name}: KL {shares.sum():.4f}, {ratio:.3f} ± {error:.3f} times the first")


if __name__ == "__main__":
    main()
