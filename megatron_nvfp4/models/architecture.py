"""Translates a model's config into Megatron's terms, by the `training` section of its family."""

from dataclasses import dataclass
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.family import require_command
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.models.shapes import ModelShapes, describe_model


@dataclass(frozen=True, kw_only=True)
class Architecture:
    config: Any
    """transformers' object."""
    transformer: dict[str, Any]
    """Keywords for Megatron's `TransformerConfig`."""
    embedding_multiplier: float
    residual_multiplier: float
    logit_divisor: float
    group_score_experts: int
    normalizes_weights: bool

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size


def architecture_of(config: Any, shapes: ModelShapes | None = None) -> Architecture:
    """`config` is the transformers object, so that trainer and sampler see the same defaults."""
    shapes = shapes or describe_model(config.to_dict())
    require_command("train", shapes.model_type, shapes.family)
    training, value = shapes.family.training, shapes.formulas(**config.to_dict()).value
    for setting, present in training.refused.items():
        if value(present):
            raise InputError(
                f"The model's config has {setting}, which `train` does not reproduce. "
                "Use a model without it, or your own Megatron script through `run`."
            )
    return Architecture(
        config=config,
        transformer={field: value(formula) for field, formula in training.settings.items()},
        embedding_multiplier=value(training.embedding_multiplier),
        residual_multiplier=value(training.residual_multiplier),
        logit_divisor=value(training.logit_divisor),
        group_score_experts=value(training.group_score_experts),
        normalizes_weights=bool(value(training.normalizes_weights)),
    )


def check_parallelism(shapes: ModelShapes, parallel: Parallelism) -> None:
    """Refuses a layout that does not divide the model. It needs no transformers."""
    count_of, total = shapes.formulas().count, len(shapes.layer_names)
    needs = [
        (count_of("get('num_key_value_heads', heads)"), "key-value heads", parallel.tensor, "tensor"),
        (count_of("heads"), "attention heads", parallel.tensor, "tensor"),
        (count_of("get('linear_num_key_heads', 0)", least=0), "linear key heads", parallel.tensor, "tensor"),
        (shapes.experts, "experts", parallel.expert, "expert"),
        (count_of("expert_width"), "columns in an expert", parallel.expert_tensor, "expert_tensor"),
    ]
    for count, what, parts, setting in needs:
        if count % parts:
            raise InputError(f"parallel: {count} {what} cannot be split {parts} ways ({setting}). Change it.")
    ends = [count for count in (parallel.first_stage_layers, parallel.last_stage_layers) if count]
    if parallel.pipeline == 1 and (ends or parallel.virtual_stages):
        raise InputError("parallel: virtual_stages and the stage sizes need pipeline above 1.")
    layers, stages = (
        total - sum(ends),
        (parallel.pipeline - len(ends)) * (parallel.virtual_stages or 1),
    )
    if layers < stages or (layers % stages if stages else layers):
        raise InputError(
            f"parallel: {layers} of the {total} layers are left for {stages} equal stages. "
            "Change pipeline, virtual_stages, first_stage_layers or last_stage_layers."
        )
