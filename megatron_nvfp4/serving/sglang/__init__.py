"""Adds `--quantization megatron_nvfp4` to SGLang, which calls `register` in each of its processes."""

from megatron_nvfp4.serving.sglang import versions
from megatron_nvfp4.serving.signatures import register_or_stop
from megatron_nvfp4.targets.engine import PLUGIN


def register() -> None:
    """SGLang only logs a plugin's failure. So the flag is added last, and is refused if anything failed."""
    register_or_stop("SGLang", versions.TESTED, versions.relied_on, _register)


def _register() -> None:
    from sglang.srt.layers import quantization
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from megatron_nvfp4.serving.sglang import hooks
    from megatron_nvfp4.serving.sglang.methods import RecipeConfig

    wrappers = {
        versions.CHOOSER: hooks.choose_model_class,
        f"{versions.LOADER}._initialize_model": hooks.build_model,
        versions.end_of_start(): hooks.after_first_load,
        f"{versions.RUNNER}.forward": hooks.forward,
        versions.before_sleep(): hooks.before_sleep,
        f"{versions.RUNNER}.check_weights": hooks.check_weights,
    }
    if versions.is_before_1_0():
        wrappers |= {versions.DISK_LOAD: hooks.load_checkpoint}
    else:
        wrappers |= {versions.TOKEN_BYTES: hooks.token_bytes, versions.POOL_BUILDER: hooks.build_pool}
        wrappers |= {versions.REQUEST_CHECK: hooks.check_request}
    for target, wrapper in wrappers.items():
        HookRegistry.register(target, wrapper, HookType.AROUND)
    for table in (quantization.QUANTIZATION_METHODS, quantization.CPU_QUANTIZATION_METHODS):
        # The first method that claims a checkpoint gets it, and ModelOpt's would claim an export.
        stock = dict(table)
        table.clear()
        table.update({PLUGIN: RecipeConfig} | stock)
    versions.add_quantization_choice(PLUGIN)
