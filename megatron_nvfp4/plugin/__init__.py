"""The public names of `trainer`, which puts a recipe into a Megatron-Core model."""

import lazy_loader

# Imported on first use: Megatron takes seconds to load and has notices to silence first.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "megatron_nvfp4",
    submod_attrs={
        "trainer.cpu": ["megatron_on_cpu"],
        "trainer.quantize.apply": ["apply_recipe"],
        "trainer.quantize.weight_quantizer": ["fixed_weights"],
    },
)
