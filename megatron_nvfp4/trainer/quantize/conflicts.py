"""Megatron settings under which a recipe would fail late, or would silently not apply."""

from dataclasses import dataclass
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import Precision
from megatron_nvfp4.trainer.sites import BuiltLinear, Model, chunks_of, configs_of, split_of, weights_of

_DECIDES = "also decides precision, which is the recipe's job"
_BYPASSES = "computes without calling the linears that the recipe sets up"
_OWN_KERNEL = (
    "runs every layer's experts through the kernel of Megatron's own engine, which knows no recipe and "
    "matches no other engine; this package's bitwise mode serves that purpose"
)
_STORES = (
    "stores quantized parameters; the recipe quantizes from BF16 ones, and 1x16 blocks cannot be gathered"
)


@dataclass(frozen=True)
class _Conflict:
    field: str
    flag: str | None
    why: str
    fine_on_te: bool = False


_CONFLICTS = (
    _Conflict("fp4_param", "--fp4-param-gather", _STORES),
    _Conflict("fp8_param", "--fp8-param-gather", _STORES),
    _Conflict("fp8", "--fp8-format", _DECIDES),
    _Conflict("fp4", "--fp4-format", _DECIDES),
    _Conflict("quant_recipe", "--te-precision-config-file", _DECIDES),
    _Conflict("use_kitchen", None, _DECIDES),
    _Conflict("fp16", "--fp16", "keeps unquantized layers in FP16, where the sampler has BF16"),
    _Conflict("use_transformer_engine_op_fuser", "--use-transformer-engine-op-fuser", _BYPASSES),
    _Conflict("use_grouped_gemm_for_shared_expert", "--use-grouped-gemm-for-shared-expert", _BYPASSES),
    _Conflict("use_grouped_gemm_for_dense_mlp", "--use-grouped-gemm-for-dense-mlp", _BYPASSES),
    _Conflict("use_fused_mla_q_uproj", None, _BYPASSES),
    _Conflict("moe_megakernel_backend", "--moe-megakernel-backend", _BYPASSES),
    _Conflict("moe_training_matches_inference", "--moe-training-matches-inference", _OWN_KERNEL),
    _Conflict("moe_single_grouped_weight", "--moe-single-grouped-weight", "merges the experts' weights"),
    _Conflict(
        "moe_virtual_expert_load_balance", "--moe-virtual-expert-load-balance", "moves experts between ranks"
    ),
    _Conflict("delay_wgrad_compute", "--delay-wgrad-compute", "needs TransformerEngine's backward", True),
    _Conflict(
        "overlap_dispatch_backward_with_experts_wgrad",
        "--overlap-dispatch-backward-with-experts-wgrad",
        "needs TransformerEngine's backward",
        True,
    ),
)


def refuse_conflicts(model: Model, backend: str) -> None:
    from megatron.core.distributed.data_parallel_base import _BaseDataParallel

    if any(isinstance(chunk, _BaseDataParallel) for chunk in chunks_of(model)):
        raise InputError("The model is already wrapped for data parallelism; apply the recipe before that.")
    for config in configs_of(model):
        for conflict in _CONFLICTS:
            if getattr(config, conflict.field, None) and not (conflict.fine_on_te and backend == "te"):
                name = (
                    f"{conflict.flag} (config.{conflict.field})"
                    if conflict.flag
                    else f"config.{conflict.field}"
                )
                raise InputError(f"{name} {conflict.why}. Remove it.")
        _refuse_valued_settings(config)


def _refuse_valued_settings(config: Any) -> None:
    ends = (config.num_layers_at_start_in_bf16, config.num_layers_at_end_in_bf16)
    # Megatron-Bridge sets it for every Nemotron-H. Megatron reads it only under a global format.
    by_default = config.is_hybrid_model and ends == (1, 1)
    if config.first_last_layers_bf16 and any(ends) and not by_default:
        raise InputError(f"--first-last-layers-bf16 (config.first_last_layers_bf16) {_DECIDES}. Remove it.")
    if config.cuda_graph_impl != "none":
        raise InputError(
            f"--cuda-graph-impl {config.cuda_graph_impl} captures layers under one global recipe, and with "
            "weights quantized once. Set it to none."
        )
    if config.transformer_impl == "inference_optimized":
        raise InputError(
            f"--transformer-impl inference_optimized {_BYPASSES}. Use transformer_engine or local."
        )
    if any((getattr(config, f"{kind}gtp_weight_remat_size", None) or 1) > 1 for kind in ("", "expert_")):
        raise InputError(
            "Weights sharded by gtp_weight_remat_size cannot be quantized. Set both such sizes to 1."
        )


def refuse_broken_blocks(site: BuiltLinear, precision: Precision) -> None:
    rows, columns = weights_of(site.linear)[0].shape
    if site.module.endswith("fc1") and site.linear.config.gated_linear_unit:
        rows //= 2  # gate and up are exported apart
    sides = [("input", columns, precision.block_size)]
    if fmt := precision.numerics.weights:
        sides.append(("output", rows, fmt.block_rows))
    for side, width, block in sides:
        if width % block:
            split = split_of(site.linear)
            remedy = "Lower the tensor-parallel size, or keep" if split else "Keep"
            raise InputError(
                f"{site.module} of {site.position} has an {side} width of "
                f"{width}{' on each rank' if split else ''}, which is no multiple of {block}. {remedy} it in "
                "BF16 with a rule."
            )
