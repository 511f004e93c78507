"""What a token costs in bytes and operations under a recipe, and how long the responses are."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_nvfp4.formats import FORMATS
from megatron_nvfp4.models.formulas import Formulas
from megatron_nvfp4.models.planning import Footprint, cache_bytes, footprint, plan_model, precision_of
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import Recipe
from megatron_nvfp4.study.simulate.config import Rollout

type Array = NDArray[np.float64]

_BYTES_PER_WEIGHT = {"bf16": 2.0} | {
    name: 1 / fmt.codes_per_byte + 1 / fmt.block_size for name, fmt in FORMATS.items()
}


class Linears(NamedTuple):
    """All the linears that behave alike."""

    stored_as: str
    multiplied_as: str
    used_share: float
    """Of these weights, by one token."""
    weights: int

    @property
    def bytes(self) -> float:
        return self.weights * _BYTES_PER_WEIGHT[self.stored_as]

    @property
    def flops(self) -> float:
        """Of one token's forward pass."""
        return 2 * self.weights * self.used_share


@dataclass(frozen=True)
class Workload:
    size: Footprint
    layers: int
    linears: list[Linears]
    cache_bytes: int
    """Of one token, in BF16."""
    attention_flops: int
    """Of one token attending to one other, in all layers."""


def describe_workload(recipe: Recipe, shapes: ModelShapes) -> Workload:
    plan = plan_model(recipe, shapes)
    config = shapes.text_config
    sizes = Formulas(shapes.family.sizes, config, "The model's config")
    linears = [linear for linear in shapes.linears if not linear.mtp]
    weights: Counter[tuple[str, str, float]] = Counter()
    for linear in linears:
        precision = precision_of(plan, linear)
        multiplied_as = "bf16" if precision.activations == "bf16" else precision.format
        used_share = min(sizes.count("num_experts_per_tok") / linear.copies, 1) if linear.routed else 1.0
        weights[precision.format, multiplied_as, used_share] += linear.weights
    if all(linear.layer is not None for linear in linears):  # a tied head is listed as no linear
        weights["bf16", "bf16", 1.0] += sizes.count("vocab_size") * sizes.count("hidden")
    return Workload(
        size=footprint(plan, shapes),
        layers=len(shapes.layer_names),
        linears=[Linears(*kind, count) for kind, count in weights.items()],
        cache_bytes=cache_bytes(plan, shapes),
        attention_flops=4 * sum(linear.columns for linear in linears if linear.module == "attention.proj"),
    )


def draw_lengths(rollout: Rollout, steps: int, seed: int) -> Array:
    """[steps, samples] of log-normal lengths, scaled so that they have the wanted mean after the cut."""
    draws = np.random.default_rng(seed).lognormal(0, rollout.spread, (steps, rollout.samples_per_step))
    low, high = 1 / draws.max(), rollout.max_new_tokens / draws.min()
    for _ in range(40):
        scale = (low * high) ** 0.5
        lengths = np.clip(draws * scale, 1, rollout.max_new_tokens)
        low, high = (scale, high) if lengths.mean() < rollout.response_tokens else (low, scale)
    return lengths.round()
