"""Stable 4-bit reinforcement learning on Megatron-Core MoE models, chosen by one recipe name."""

from megatron_nvfp4._lazy_names import lazy_names

# Imported on first use, so that a submit host never loads torch.
_HOMES = {
    "InputError": "errors",
    "RunError": "errors",
    "load_recipe": "recipe",
    "register_rule": "recipe",
    "apply_recipe": "plugin",
}
_PUBLIC_PACKAGES = ("hosts", "launch", "models", "numerics", "plugin", "recipe", "rl", "sync")
__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES | {package: package for package in _PUBLIC_PACKAGES})
