"""Adds `--quantization megatron_nvfp4` to SGLang, which calls `register` in each of its processes."""

from megatron_nvfp4.serving.signatures import fits_the_plugin
from megatron_nvfp4.targets.engine import PLUGIN

_LOADER = "sglang.srt.model_loader.loader"
_CHOOSER = "sglang.srt.model_loader.utils.get_model_architecture"
_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"
# Each function that the plugin wraps or leans on, with the parameters that it passes or reads.
_RELIED_ON = {
    _CHOOSER: ("model_config",),
    f"{_LOADER}._initialize_model": ("model_config", "load_config", "quant_config"),
    f"{_LOADER}._FullWeightLoadValidatedModel.begin_full_weight_load": ("self",),
    f"{_LOADER}._FullWeightLoadValidatedModel.validate_loaded_weights": ("self",),
    f"{_RUNNER}.init_weight_updater": ("self",),
    f"{_RUNNER}.check_weights": ("self", "action", "names", "role"),
    f"{_UPDATER}._discard_pending_weight_halves": ("model",),
    f"{_UPDATER}.WeightUpdater.begin_weight_update": ("self",),
    f"{_UPDATER}.WeightUpdater.end_weight_update": ("self", "run_post_load"),
    f"{_UPDATER}.WeightUpdater.load_rejection": ("self", "op"),
}


def register() -> None:
    """SGLang only logs a plugin's failure. So the flag is added last, and is refused if anything failed."""
    if not fits_the_plugin("SGLang", "1.0.1", _RELIED_ON):
        return
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.layers import quantization
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from megatron_nvfp4.serving.sglang import hooks
    from megatron_nvfp4.serving.sglang.methods import RecipeConfig

    HookRegistry.register(_CHOOSER, hooks.choose_model_class, HookType.AROUND)
    HookRegistry.register(f"{_LOADER}._initialize_model", hooks.build_model, HookType.AROUND)
    HookRegistry.register(f"{_RUNNER}.init_weight_updater", hooks.after_first_load, HookType.AROUND)
    HookRegistry.register(f"{_RUNNER}.check_weights", hooks.check_weights, HookType.AROUND)
    for table in (quantization.QUANTIZATION_METHODS, quantization.CPU_QUANTIZATION_METHODS):
        # The first method that claims a checkpoint gets it, and ModelOpt's would claim an export.
        stock = dict(table)
        table.clear()
        table.update({PLUGIN: RecipeConfig} | stock)
    add_quantization_method_choices([PLUGIN])
