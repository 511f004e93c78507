"""All that the plugin needs of SGLang's private code, and all that differs between its releases.

Releases before 1.0 take updates through their own routes only, and have no bitwise mode.
"""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from megatron_nvfp4.targets.limits import (
    ATTENTION_GROUPS,
    NO_PREFILL_GRAPHS,
    TEXT_ONLY,
    Engine,
    limited_flags,
)

TESTED = ("0.5.12", "0.5.16", "1.0.1")
LOADER = "sglang.srt.model_loader.loader"
CHOOSER = "sglang.srt.model_loader.utils.get_model_architecture"
DISK_LOAD = f"{LOADER}.DefaultModelLoader.load_weights_and_postprocess"
RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
TOKEN_BYTES = "sglang.srt.model_executor.pool_configurator.DefaultPoolConfigurator._compute_cell_size"
POOL_BUILDER = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._build_mha_kv_pool"
REQUEST_CHECK = "sglang.srt.managers.tokenizer_manager.TokenizerManager._validate_one_request"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"


def is_before_1_0() -> bool:
    return version("sglang").startswith("0.")


def end_of_start() -> str:
    """The method after which a runner's model is loaded, and can take updates."""
    return f"{RUNNER}.{'load_model' if is_before_1_0() else 'init_weight_updater'}"


def before_sleep() -> str:
    """The function that is given the model just before its memory is released."""
    has_components = find_spec("sglang.srt.managers.scheduler_components")
    module = "scheduler_components.weight_updater" if has_components else "scheduler_update_weights_mixin"
    return f"sglang.srt.managers.{module}._export_static_state"


def relied_on() -> dict[str, tuple[str, ...]]:
    """Each function that the plugin wraps or leans on, with the parameters that it passes or reads."""
    functions = {
        CHOOSER: ("model_config",),
        f"{LOADER}._initialize_model": ("model_config", "load_config", "quant_config"),
        f"{RUNNER}.forward": ("self", "forward_batch"),
        end_of_start(): ("self",),
        before_sleep(): ("model",),
    }
    if is_before_1_0():
        return functions | {
            DISK_LOAD: ("model",),
            f"{RUNNER}.check_weights": ("self", "action"),
            "sglang.srt.server_args.get_global_server_args": (),
        }
    return functions | {
        f"{LOADER}._FullWeightLoadValidatedModel.begin_full_weight_load": ("self",),
        f"{LOADER}._FullWeightLoadValidatedModel.validate_loaded_weights": ("self",),
        f"{RUNNER}.check_weights": ("self", "action", "names", "role"),
        TOKEN_BYTES: ("self", "kvc"),
        POOL_BUILDER: ("self", "mha_pool_class"),
        REQUEST_CHECK: ("self", "obj"),
        "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool._create_buffers_normal": ("self",),
        f"{_UPDATER}._discard_pending_weight_halves": ("model",),
        f"{_UPDATER}.WeightUpdater.begin_weight_update": ("self",),
        f"{_UPDATER}.WeightUpdater.end_weight_update": ("self", "run_post_load"),
        f"{_UPDATER}.WeightUpdater.load_rejection": ("self", "op"),
    }


def add_quantization_choice(name: str) -> None:
    if is_before_1_0():
        from sglang.srt.server_args import add_quantization_method_choices
    else:
        from sglang.srt.arg_groups.choices import add_quantization_method_choices
    add_quantization_method_choices([name])


def setting(flag: str) -> Any:
    """A flag's value as SGLang resolved it. None if an older release lacks the flag."""
    name = flag[2:].replace("-", "_")
    if is_before_1_0():
        from sglang.srt.server_args import get_global_server_args

        return getattr(get_global_server_args(), name, None)
    from sglang.srt import runtime_context as context

    groups = [getattr(context.get_exec(), group) for group in ("moe", "offload", "features", "mamba")]
    groups += [context.get_parallel(), context.get_lora(), context.get_spec(), context.get_device()]
    groups += [context.get_model(), context.get_memory(), context.get_disagg(), context.get_mm()]
    return next(getattr(group, name) for group in groups if hasattr(group, name))


def engine_flags() -> dict[str, object]:
    flags = {flag: setting(flag) for flag in (*limited_flags("sglang"), "--speculative-algorithm", TEXT_ONLY)}
    if not is_before_1_0() and setting("--device") != "cpu":
        from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend

        flags[NO_PREFILL_GRAPHS] = check_cuda_graph_backend(Phase.PREFILL, Backend.DISABLED)
    return flags


def this_engine() -> Engine:
    from sglang.srt.distributed.parallel_state import get_tp_group

    gpus = get_tp_group().world_size  # older releases have other flags for the groups
    return Engine("sglang", gpus, engine_flags() | {ATTENTION_GROUPS: gpus // _attention_group().world_size})


def this_rank() -> int:
    from sglang.srt.distributed.parallel_state import get_tp_group

    return get_tp_group().rank_in_group


def place_of(module: Any) -> tuple[int, int]:
    """This rank among those that share the module, and their number."""
    if hasattr(module, "moe_ep_rank"):
        return module.moe_ep_rank, module.moe_ep_size
    if is_before_1_0() and hasattr(module, "tp_rank"):
        return module.tp_rank, module.tp_size
    group = getattr(module, "tp_group", _attention_group())
    return (0, 1) if group is None else (group.rank_in_group, group.world_size)


def _attention_group() -> Any:
    from sglang.srt.distributed.parallel_state import get_attn_tp_group

    return get_attn_tp_group()
