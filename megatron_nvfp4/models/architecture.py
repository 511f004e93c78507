"""Translates a model's config into Megatron's terms, by the `training` section of its family."""

from collections.abc import Iterator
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
    require_trainable(shapes, config.to_dict())
    training, value = shapes.family.training, shapes.formulas(**config.to_dict()).value
    return Architecture(
        config=config,
        transformer={field: value(formula) for field, formula in training.settings.items()},
        embedding_multiplier=value(training.embedding_multiplier),
        residual_multiplier=value(training.residual_multiplier),
        logit_divisor=value(training.logit_divisor),
        group_score_experts=value(training.group_score_experts),
        normalizes_weights=bool(value(training.normalizes_weights)),
    )


def require_trainable(shapes: ModelShapes, completed: dict[str, Any] | None = None) -> None:
    require_command("train", shapes.model_type, shapes.family)
    for setting in untrained_settings(shapes, completed):
        raise InputError(
            f"The model's config has {setting}, which `train` does not reproduce. "
            "Use a model without it, or your own Megatron script through `run`."
        )


def untrained_settings(shapes: ModelShapes, completed: dict[str, Any] | None = None) -> Iterator[str]:
    """Without the config as transformers `completed` it, this passes over what rests on a default."""
    written = shapes.text_config
    rope = written.get("rope_parameters") or written.get("rope_scaling")
    rope = {"rope_type": rope.get("type")} | rope if isinstance(rope, dict) else {}
    formulas = shapes.formulas(**completed or {"rope_parameters": rope})
    for setting, formula in shapes.family.training.refused.items():
        try:
            present = formulas.value(formula)
        except InputError:
            if completed:
                raise
            continue
        if present:
            yield setting


def check_parallelism(shapes: ModelShapes, parallel: Parallelism) -> None:
    """Refuses a layout that does not divide the model. It needs no transformers."""
    formulas, training = shapes.formulas(), shapes.family.training
    count_of, total = formulas.count, len(shapes.layer_names)
    linear_heads = count_of("get('linear_num_key_heads', 0)", least=0)
    needs = [
        (count_of("get('num_key_value_heads', heads)"), "key-value heads", parallel.tensor, "tensor"),
        (count_of("heads"), "attention heads", parallel.tensor, "tensor"),
        (linear_heads, "linear key heads", parallel.tensor * parallel.context, "tensor x context"),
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
    first = parallel.first_stage_layers or 0
    starts = [first + stage * layers // (stages or 1) for stage in range(stages + 1)]
    for start in starts:
        if 0 < start < total and not formulas.value(training.may_begin_stage, layer=start, mtp=False):
            raise InputError(
                f"parallel: layer {start} begins a stage, but reuses an earlier layer's choice of tokens. "
                "Change pipeline, first_stage_layers or last_stage_layers."
            )
