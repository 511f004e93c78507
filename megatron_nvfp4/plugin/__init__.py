"""Puts a recipe into a Megatron-Core model."""

from megatron_nvfp4._lazy_names import lazy_names

# Imported on first use: Megatron takes seconds to load and has notices to silence first.
_HOMES = {"apply_recipe": "apply", "fixed_weights": "weight_quantizer"}
__all__ = list(_HOMES)
__getattr__ = lazy_names(__name__, _HOMES)
