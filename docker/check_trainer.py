"""Imports Megatron, with TransformerEngine if the argument is `true`, and builds a model with the recipe.

An image is built without a GPU, and TransformerEngine's modules need one. So the model has Megatron's own.
"""

import sys

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.build.layers import RMSNorm
from megatron_nvfp4.trainer.build.spec import portable_layer
from megatron_nvfp4.trainer.ranks import megatron_ranks

if sys.argv[1] == "true" and not HAVE_TE:
    import transformer_engine.pytorch  # noqa: F401  (Megatron hides the error)

    sys.exit("TransformerEngine imports, but Megatron does not use it.")

with megatron_ranks(Parallelism(), seed=0):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=2,
        num_moe_experts=4,
        moe_ffn_hidden_size=64,
        normalization="RMSNorm",
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    layer = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm")
    layer.submodules = portable_layer(layer.submodules, config)
    model = GPTModel(config, TransformerBlockSubmodules([layer] * 2, RMSNorm), 128, 16)
    apply_recipe(model, "nvfp4-rl", backend="reference")
print(
    f"Megatron builds a model under nvfp4-rl, {'with' if HAVE_TE else 'without'} TransformerEngine installed."
)
