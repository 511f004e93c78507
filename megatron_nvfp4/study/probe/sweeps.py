"""Three sweeps over the layers: BF16 forward, BF16 backward, and every variant forward."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from megatron_nvfp4.study.probe.matrices import Rounding
from megatron_nvfp4.study.probe.model import LayeredModel, State
from megatron_nvfp4.study.probe.predictions import fisher_gradient
from megatron_nvfp4.study.probe.variants import UNQUANTIZED, Form, Variant

# Wraps a loop over the layers, to show progress under a title.
type Track = Callable[[range, str], Iterable[int]]


@dataclass
class Outcome:
    outputs: dict[Variant, Tensor] = field(default_factory=dict)
    flips: Counter[tuple[Variant, Variant]] = field(default_factory=Counter)
    routings: int = 0
    """Tokens times layers with a router."""
    rounding: dict[tuple[int, Form], Rounding] = field(default_factory=dict)
    estimated_kl: dict[tuple[int, Form], float] = field(default_factory=dict)


def reference_states(model: LayeredModel, windows: Tensor, track: Track) -> list[State]:
    """The embedding, then each layer's output."""
    states = [model.embed(windows)]
    for index in track(range(model.depth), "BF16"):
        states.append(model.forward(model.layer(index), states[-1]))
    return states


def reference_gradients(model: LayeredModel, reference: list[State], track: Track) -> list[Tensor]:
    """`fisher_gradient`, carried back to each layer's output."""
    gradients = [fisher_gradient(model.head(), reference[-1].hidden, model.device)]
    for step in track(range(model.depth), "Sensitivity"):
        if index := model.depth - 1 - step:
            gradients.append(model.backward(model.layer(index), reference[index], gradients[-1]))
    return gradients[::-1]


def run_variants(
    model: LayeredModel,
    reference: list[State],
    gradients: list[Tensor] | None,
    pairs: Collection[tuple[Variant, Variant]],
    changes: Collection[tuple[int, Form]],
    track: Track,
) -> Outcome:
    """Runs both sides of each pair, and with `gradients` estimates the KL of each change to one layer.

    Variants are one until the first layer in which they differ.
    """
    outcome, variants = Outcome(), dict.fromkeys(variant for pair in pairs for variant in pair)
    states = {variant.first(0): reference[0] for variant in (Variant(()), *variants)}
    for index in track(range(model.depth), "Recipes"):
        forms = [form for layer, form in changes if layer == index]
        alone = {form: Variant.one_layer(index, form, index + 1) for form in forms if gradients}
        before, states, layer = states, {}, model.layer(index)
        states[Variant.one_layer(index, UNQUANTIZED, index + 1)] = exact = reference[index + 1]
        for start in (*(variant.first(index + 1) for variant in variants), *alone.values()):
            if start not in states:
                states[start] = model.forward(
                    layer, before[start.first(index)], start.forms[-1], start.sampler
                )
        outcome.rounding |= {(index, form): layer.rounding(form) for form in forms}
        del layer, before  # or two layers would be in memory as the next is read

        if gradients:
            for form, start in alone.items():
                outcome.estimated_kl[index, form] = _estimate(
                    gradients[index], exact.hidden, states[start].hidden
                )
        if exact.chosen is not None:
            outcome.routings += len(exact.chosen)
            for pair in pairs:
                first, second = (states[variant.first(index + 1)].chosen for variant in pair)
                assert first is not None and second is not None
                outcome.flips[pair] += int((first != second).any(1).sum())
    outcome.outputs = {variant: states[variant].hidden for variant in variants}
    return outcome


def _estimate(gradient: Tensor, exact: Tensor, changed: Tensor) -> float:
    """Takes the errors of different tokens to be independent, which makes each token a sample of its own."""
    total = sum(
        float((slope.float() * (after.float() - before.float())).sum(-1).square().sum())
        for slope, before, after in zip(gradient, exact, changed, strict=True)
    )
    return total / 2 / (exact.shape[0] * (exact.shape[1] - 1))
