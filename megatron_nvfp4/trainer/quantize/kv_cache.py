"""Makes Megatron's attention see keys and values as a sampler's quantized cache holds them."""

from typing import Any

from megatron.core.transformer.attention import SelfAttention

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFormat
from megatron_nvfp4.numerics.cache_rows import as_cached
from megatron_nvfp4.targets.limits import WIDEST_CACHED_HEAD
from megatron_nvfp4.trainer.quantize.numbering import NumberedPlan
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, layers_of


def quantized_caches(
    model: Model, sites: list[BuiltLinear], numbered: NumberedPlan
) -> list[tuple[Any, CacheFormat]]:
    """This rank's attentions whose cache the plan quantizes. Refuses those that no sampler stores so."""
    attending, found = {site.position for site in sites if site.module == "attention.qkv"}, []
    for position, layer in layers_of(model):
        fmt = numbered.plan.cache_formats.get(numbered.layer(position))
        if fmt is None or position.mtp or position not in attending:
            continue
        heads = layer.self_attention
        if not isinstance(heads, SelfAttention) or heads.config.kv_channels > WIDEST_CACHED_HEAD:
            raise InputError(
                f"'{numbered.plan.recipe.name}' quantizes kv_cache, which needs grouped-query attention with "
                f"heads of at most {WIDEST_CACHED_HEAD} columns, and {position} has another "
                f"{type(heads).__name__}. Keep kv_cache in bf16."
            )
        if (ranks := heads.pg_collection.tp.size()) > heads.config.num_query_groups and fmt.keys:
            raise InputError(
                f"'{numbered.plan.recipe.name}' quantizes kv_cache, which rounds each key with all of its "
                f"queries at hand, and {ranks} tensor-parallel ranks share {heads.config.num_query_groups} "
                "key-value heads. Use fewer ranks, or keep kv_cache in bf16."
            )
        found.append((heads, fmt))
    return found


def install(caches: list[tuple[Any, CacheFormat]], bitwise: bool) -> None:
    for heads, fmt in caches:
        heads.core_attention.cache_format = fmt  # bitwise mode's attention reads it too
        heads.register_forward_pre_hook(_refuse_inference, with_kwargs=True)
        if not bitwise:
            heads.core_attention.register_forward_pre_hook(_round_inputs)


def _round_inputs(attention: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    query, key, value, *more = inputs
    return query, *as_cached(query, key, value, attention.cache_format), *more


def _refuse_inference(_: Any, __: Any, options: dict[str, Any]) -> None:
    """Megatron's decoding kernels pass the core attention by."""
    if any(options.get(name) is not None for name in ("inference_context", "inference_params")):
        raise InputError("Megatron's own KV cache cannot follow a recipe's kv_cache. Keep that in bf16.")
