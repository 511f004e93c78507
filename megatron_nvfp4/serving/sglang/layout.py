"""Refuses the ways of starting SGLang under which the plugin would not compute the recipe."""

from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from torch import nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.engine import PLUGIN


def require_servable_layout() -> None:
    moe, offload, parallel = get_exec().moe, get_exec().offload, get_parallel()
    moves_experts, moves_weights = "it moves or copies experts", "it takes weights off the device"
    refusals = {
        "--pp-size": (parallel.pp_size > 1, "a stage's answers do not reach the sync"),
        "--moe-a2a-backend": (moe.moe_a2a_backend != "none", "it hands tokens over in formats of its own"),
        "--moe-runner-backend": (
            moe.moe_runner_backend not in ("auto", "triton"),
            "the plugin is the runner",
        ),
        "--moe-dp-size": (parallel.moe_dp_size > 1, moves_experts),
        "--enable-eplb": (moe.enable_eplb, moves_experts),
        "--ep-num-redundant-experts": (moe.ep_num_redundant_experts, moves_experts),
        "--init-expert-location": (moe.init_expert_location != "trivial", moves_experts),
        "--enable-paged-experts": (moe.enable_paged_experts, moves_weights),
        "--kt-weight-path": (moe.kt_weight_path, moves_weights),
        "--cpu-offload-gb": (offload.cpu_offload_gb > 0, moves_weights),
        "--offload-group-size": (offload.offload_group_size > 0, moves_weights),
        "--enable-lora": (get_lora().enable_lora or get_lora().lora_paths, "adapters are not in the recipe"),
    }
    for flag, (given, reason) in refusals.items():
        if given:
            raise InputError(
                f"--quantization {PLUGIN} cannot run with {flag}: {reason}. Leave that flag out."
            )


def place_of(module: nn.Module) -> tuple[int, int]:
    """This rank among those that share the module, and their number."""
    from sglang.srt.distributed.utils import get_group_rank_size

    if hasattr(module, "moe_ep_rank"):
        return get_parallel().moe_ep_rank, get_parallel().moe_ep_size
    return get_group_rank_size(getattr(module, "tp_group", get_parallel().attn_tp_group))
