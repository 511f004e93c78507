"""Stable 4-bit reinforcement learning on Megatron-Core MoE models, chosen by one recipe name."""

import lazy_loader

__all__ = ["InputError", "RunError", "apply_recipe", "load_recipe", "register_rule"]

# Imported on first use, so that a submit host never loads torch.
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__,
    submodules=["cli", "hosts", "launch", "models", "numerics", "plugin", "recipe", "rl", "sync"],
    submod_attrs={
        "errors": ["InputError", "RunError"],
        "recipe": ["load_recipe", "register_rule"],
        "plugin": ["apply_recipe"],
    },
)
