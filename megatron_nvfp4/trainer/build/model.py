"""Builds this rank's chunks of a Megatron `GPTModel` for a Hugging Face architecture."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from torch import Tensor, nn

from megatron_nvfp4.models.architecture import Architecture
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.build import latent_attention
from megatron_nvfp4.trainer.build.rotation import match_rotation
from megatron_nvfp4.trainer.build.router import with_exact_router
from megatron_nvfp4.trainer.build.spec import block_spec
from megatron_nvfp4.trainer.ranks import current_device


def transformer_config(model: Architecture, parallel: Parallelism, **overrides: Any) -> TransformerConfig:
    settings = {
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "pipeline_dtype": torch.bfloat16,
        "normalization": "RMSNorm",
        "activation_func": nn.functional.silu,
        "gated_linear_unit": True,
        "bias_activation_fusion": True,
        "add_bias_linear": False,
        # Dropout or a balancing loss would make the trainer's policy differ from the sampler's.
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
        "calculate_per_token_loss": True,
        "perform_initialization": False,
        "use_cpu_initialization": not torch.cuda.is_available(),
        "tensor_model_parallel_size": parallel.tensor,
        "sequence_parallel": parallel.tensor > 1,
        "context_parallel_size": parallel.context,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": parallel.expert_tensor,
        "pipeline_model_parallel_size": parallel.pipeline,
        "virtual_pipeline_model_parallel_size": parallel.virtual_stages,
        "num_layers_in_first_pipeline_stage": parallel.first_stage_layers,
        "num_layers_in_last_pipeline_stage": parallel.last_stage_layers,
        "variable_seq_lengths": parallel.pipeline > 1,
    }
    settings |= model.transformer
    if settings.get("multi_latent_attention"):
        return MLATransformerConfig(**settings | latent_attention.SETTINGS | overrides)
    return TransformerConfig(**settings | overrides)


def build_chunks(model: Architecture, parallel: Parallelism, **overrides: Any) -> list[GPTModel]:
    """The weights are left unset. `overrides` are fields of Megatron's `TransformerConfig`."""
    config = transformer_config(model, parallel, **overrides)
    stages = range(parallel.virtual_stages) if parallel.virtual_stages else [None]
    return [_build_chunk(model, config, stage).to(current_device()) for stage in stages]


def _build_chunk(model: Architecture, config: TransformerConfig, stage: int | None) -> GPTModel:
    spec = block_spec(config, stage)
    spec.layer_specs = [with_exact_router(layer, model, config) for layer in spec.layer_specs]
    if model.residual_multiplier != 1:
        scaled = partial(_scaled_residual, model.residual_multiplier)
        # Megatron calls a plain function here, and would try to build anything else.
        add = {"self_attn_bda": lambda *_: scaled, "mlp_bda": lambda *_: scaled}
        spec.layer_specs = [
            replace(layer, submodules=replace(layer.submodules, **add)) for layer in spec.layer_specs
        ]
    ranks = config.tensor_model_parallel_size
    chunk = GPTModel(
        config,
        spec,
        vocab_size=-(-model.vocab_size // ranks) * ranks,
        max_sequence_length=model.config.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=model.config.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=model.config.rope_parameters["rope_theta"],
        vp_stage=stage,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    match_rotation(chunk, model.config)
    if chunk.pre_process and model.embedding_multiplier != 1:
        chunk.embedding.register_forward_hook(lambda _, __, out: out * model.embedding_multiplier)
    if chunk.post_process and model.logit_divisor != 1:
        chunk.logit_divisor = model.logit_divisor  # `Head`'s backward does not pass through the hook
        chunk.output_layer.register_forward_hook(lambda _, __, out: (out[0] / model.logit_divisor, out[1]))
    return chunk


def _scaled_residual(multiplier: float, branch: tuple[Tensor, None], residual: Tensor, _: float) -> Tensor:
    return residual + branch[0] * multiplier
