"""Runs a probe and gathers its report."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.models.planning import cache_bytes, footprint
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.study.probe.matrices import Rounding
from megatron_nvfp4.study.probe.model import LayeredModel
from megatron_nvfp4.study.probe.predictions import compare
from megatron_nvfp4.study.probe.request import Request
from megatron_nvfp4.study.probe.sweeps import Track, reference_gradients, reference_states, run_variants
from megatron_nvfp4.study.probe.variants import UNQUANTIZED, Form, Variant
from megatron_nvfp4.study.probe.weights import random_reader, weights_folder
from megatron_nvfp4.study.probe.windows import cut_windows
from megatron_nvfp4.trainer.cpu import float32_products

REPORT_VERSION = 1
_FEWEST_SCORES = 3


def measure(
    request: Request,
    candidates: Collection[tuple[int, Form]] = (),
    track: Track = lambda layers, _title: layers,
) -> tuple[dict[str, Any], dict[tuple[int, Form], float]]:
    """The report, and the KL of each change to one layer: those that the recipes make, and `candidates`."""
    model, windows, random = open_model(request)
    bf16 = Variant((UNQUANTIZED,) * model.depth)
    trainers = {name: Variant.of(plan) for name, plan in request.plans.items()}
    own = [(layer, form) for trainer in trainers.values() for layer, form in enumerate(trainer.forms) if form]
    changes = dict.fromkeys([*own, *candidates])
    alone = {change: Variant.one_layer(*change, model.depth) for change in changes if request.exact}
    caches = {name: one.only_cache() for name, one in trainers.items() if request.plans[name].cache_formats}
    pairs = dict.fromkeys(
        [pair for trainer in trainers.values() for pair in ((bf16, trainer), (trainer.in_sampler(), trainer))]
        + [(bf16, variant) for variant in (*alone.values(), *caches.values())]
    )
    _require_memory(
        windows.numel() * request.shapes.text_config["hidden_size"], 2 * (model.depth + len(pairs))
    )

    with float32_products() if model.device.type == "cpu" else _explaining_a_full_gpu():
        reference = reference_states(model, windows, track)
        gradients = reference_gradients(model, reference, track) if changes and not request.exact else None
        outcome = run_variants(model, reference, gradients, pairs, changes, track)
        del reference, gradients
        logprobs, differences = compare(model.head(), outcome.outputs, windows, pairs)
    layer_kl = outcome.estimated_kl | {change: differences[bf16, v].kl for change, v in alone.items()}

    def layer_record(layer: int, form: Form) -> dict[str, Any]:
        rounding = outcome.rounding.get((layer, form), Rounding())
        return {
            "index": layer,
            "weight_error": rounding.relative_error,
            "share_of_four": rounding.share_of_four,
            "kl": layer_kl[layer, form] if form else 0.0,
        }

    def recipe_record(name: str, trainer: Variant) -> dict[str, Any]:
        engines, routings = (trainer.in_sampler(), trainer), max(outcome.routings, 1)
        return {
            "perplexity": _perplexity(logprobs[trainer], name),
            "kl": differences[bf16, trainer].kl,
            "logprob_gap": float((logprobs[trainer] - logprobs[bf16]).abs().mean()),
            "score_correlation": _correlation(logprobs[trainer].sum(1), logprobs[bf16].sum(1)),
            "routing_flips": outcome.flips[bf16, trainer] / routings,
            "mismatch_kl": differences[engines].kl,
            "mismatch_gap": differences[engines].gap,
            "mismatch_routing_flips": outcome.flips[engines] / routings,
            "bytes": footprint(request.plans[name], request.shapes).packed_bytes,
            "kv_cache_kl": differences[bf16, caches[name]].kl if name in caches else 0.0,
            "kv_cache_bytes": cache_bytes(request.plans[name], request.shapes),
            "layers": [layer_record(*change) for change in enumerate(trainer.forms)],
        }

    report = {
        "version": REPORT_VERSION,
        "model": request.model,
        "random_weights": random,
        "text": str(request.text_file),
        "windows": windows.shape[0],
        "window_tokens": windows.shape[1],
        "device": model.device.type,
        "layer_kl": "exact" if request.exact else "estimated",
        "bf16_perplexity": _perplexity(logprobs[bf16], "BF16"),
        "recipes": {name: recipe_record(name, trainer) for name, trainer in trainers.items()},
    }
    return report, layer_kl


def open_model(request: Request) -> tuple[LayeredModel, Tensor, bool]:
    shapes, config = request.shapes, transformers_config(request.shapes)
    folder = weights_folder(request.model, shapes)
    read = (
        HuggingFaceSource(folder, shapes).read if folder else random_reader(shapes, config.initializer_range)
    )
    windows = cut_windows(request, folder, config)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return LayeredModel(config, shapes, read, device), windows, folder is None


def _require_memory(elements: int, states: int) -> None:
    needed, present = 2 * elements * states, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise InputError(
            f"The hidden states would take {needed / 2**30:,.0f} GiB, and this machine has "
            f"{present / 2**30:,.0f}. Lower --windows or --window-tokens, or probe fewer recipes at once."
        )


@contextmanager
def _explaining_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(
            "One layer does not fit on the GPU. Lower --window-tokens, probe fewer recipes at once, or use "
            "the CPU by setting CUDA_VISIBLE_DEVICES to nothing."
        ) from None


def _perplexity(logprobs: Tensor, name: str) -> float:
    perplexity = (-logprobs.mean()).exp()
    if not perplexity.isfinite():
        raise RunError(f"Under {name} the model's predictions overflow. Check the checkpoint.")
    return float(perplexity)


def _correlation(first: Tensor, second: Tensor) -> float | None:
    if len(first) < _FEWEST_SCORES or first.unique().numel() == 1 or second.unique().numel() == 1:
        return None
    return float(torch.corrcoef(torch.stack([first, second]))[0, 1])
