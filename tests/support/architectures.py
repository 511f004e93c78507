"""What the tests of MLA, MTP and `HybridModel` share."""

import torch

from megatron_nvfp4.trainer.quantize.report import running_numerics
from megatron_nvfp4.trainer.ranks import current_device

SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "ffn_hidden_size": 64,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "moe_token_dispatcher_type": "alltoall",
    "normalization": "RMSNorm",
    "hidden_dropout": 0.0,
    "add_bias_linear": False,
    "use_cpu_initialization": True,
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "pipeline_dtype": torch.bfloat16,
}


def recipe_file(folder, text):
    (folder / "recipe.yaml").write_text(f"extends: nvfp4-rl\nrules: {text}")
    return folder / "recipe.yaml"


def quantized_paths(model):
    """Paths within this chunk, with the experts of a layer folded into one."""
    paths = (path for path, module in model.named_modules() if running_numerics(module).weights)
    return {"".join(path.partition(".experts")[:2]) for path in paths}


def loss_of(model):
    tokens = torch.randint(128, (2, 16), device=current_device())
    positions = torch.arange(16, device=current_device()).expand(2, -1)
    return model.to(current_device())(
        tokens, positions, None, labels=tokens, loss_mask=torch.ones_like(tokens)
    ).mean()
