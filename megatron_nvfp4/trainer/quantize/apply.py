"""`apply_recipe`: from one name to a model that computes exactly the plan."""

import os
from dataclasses import dataclass
from typing import Any

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.recipe import BF16, PrecisionPlan, Recipe, load_recipe
from megatron_nvfp4.trainer.bitwise import layers as bitwise_layers
from megatron_nvfp4.trainer.bitwise.gated_delta import delta_linears
from megatron_nvfp4.trainer.bitwise.limits import refuse_quantized, refuse_uncovered
from megatron_nvfp4.trainer.quantize import kv_cache, te_backend, triton_backend
from megatron_nvfp4.trainer.quantize.backends import Backend, choose_backend
from megatron_nvfp4.trainer.quantize.conflicts import refuse_broken_blocks, refuse_conflicts
from megatron_nvfp4.trainer.quantize.numbering import NumberedPlan, plan_built_model
from megatron_nvfp4.trainer.quantize.report import print_report, running_numerics
from megatron_nvfp4.trainer.sites import Model, find_sites, language_models


@dataclass(frozen=True)
class Applied:
    """Left on each chunk, as a plain attribute that no checkpoint sees."""

    numbered: NumberedPlan
    backend: Backend
    bitwise: bool


def apply_recipe(
    model: Model,
    recipe: str | os.PathLike[str] | Recipe,
    *,
    backend: str = "auto",
    allow_split_scales: bool = False,
    hf_layers: int | None = None,
    quiet: bool = False,
    bitwise: bool = False,
) -> PrecisionPlan:
    """Makes a built Megatron model, or the list of its chunks, run `recipe`, and returns the plan.

    Call it on every rank, before DDP wraps the model and before any forward. A refusal leaves
    the model untouched.

    Args:
        backend: `auto`, `te`, `triton` or `reference`.
        allow_split_scales: accept that `te` scales each tensor-parallel shard on its own.
        hf_layers: the Hugging Face model's layer count, for a `HybridModel` that leaves it open.
        quiet: do not print the table of what the model runs.
        bitwise: compute with the kernels of a sampler in bitwise mode, so that logprobs equal its own.
    """
    numbered = plan_built_model(model, find_sites(model), load_recipe(recipe), hf_layers)
    apply_plan(model, numbered, backend, allow_split_scales, quiet, bitwise)
    return numbered.plan


def apply_plan(
    model: Model,
    numbered: NumberedPlan,
    backend: str,
    allow_split_scales: bool,
    quiet: bool,
    bitwise: bool = False,
) -> None:
    """`apply_recipe`, for a caller that has resolved the plan already."""
    if earlier := applied_to(model):
        raise InputError(
            f"The model already runs recipe '{earlier.numbered.plan.recipe.name}', and quantizers outlive "
            f"a change of recipe. Build the model again to apply '{numbered.plan.recipe.name}'."
        )
    chosen = choose_backend(backend, numbered.plan, bitwise)
    if bitwise:
        refuse_uncovered(model)
    refuse_conflicts(model, chosen.name)
    sites = find_sites(model)
    caches = kv_cache.quantized_caches(model, sites, numbered)
    assignments = [(site, numbered.precision(site.position, site.module)) for site in sites]
    if bitwise:
        assignments += [(site, BF16) for site in delta_linears(model)]
    for site, precision in assignments:
        if bitwise:
            triton_backend.check(site)
        if precision.quantized:
            if bitwise:
                refuse_quantized(site)
            if chosen.name != "te":
                triton_backend.check(site)
            refuse_broken_blocks(site, precision)

    if chosen.name == "te":
        te_backend.check(numbered.plan, assignments, allow_split_scales)
        te_backend.install(model, numbered.plan, assignments)
    else:
        triton_backend.install(model, assignments, chosen.name, bitwise)
    if bitwise:
        bitwise_layers.install(model)
    kv_cache.install(caches, bitwise)
    for chunk in language_models(model):
        chunk._nvfp4_applied = Applied(numbered, chosen, bitwise)
        _verify_at_first_forward(chunk, numbered)
    if not quiet:
        print_report(model, numbered, chosen)


def applied_to(model: Model) -> Applied | None:
    found = (getattr(chunk, "_nvfp4_applied", None) for chunk in language_models(model))
    return next(filter(None, found), None)


def is_bitwise(model: Model) -> bool:
    applied = applied_to(model)
    return applied is not None and applied.bitwise


def _verify_at_first_forward(chunk: Any, numbered: NumberedPlan) -> None:
    """A host may replace modules, or give TE's linears other recipes, after ours was applied."""

    def verify(module: Any, _: Any) -> None:
        for site in find_sites(module):
            planned = numbered.precision(site.position, site.module).numerics
            # An adapter such as LoRA keeps the linear inside it.
            if planned not in map(running_numerics, site.linear.modules()):
                raise RunError(
                    f"{site.module} of {site.position} was changed after recipe "
                    f"'{numbered.plan.recipe.name}' was applied, and no longer follows it. Apply the recipe "
                    "after that change."
                )
        handle.remove()

    handle = chunk.register_forward_pre_hook(verify)
