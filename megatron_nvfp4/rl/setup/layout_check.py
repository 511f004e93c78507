"""The checks of a run that need only config.json, so that a submit host can make them. No torch."""

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.architecture import check_parallelism, require_trainable
from megatron_nvfp4.models.overrides import with_overrides
from megatron_nvfp4.models.planning import sharding_problems
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.models.support import require_syncable
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.targets.limits import Engine, Setup, require_within_limits


def check_layout(config: RunConfig, ranks: int) -> tuple[ModelShapes, PrecisionPlan]:
    """Checks model, recipe and batch sizes against a number of ranks, from config.json alone."""
    overrides = config.model_overrides
    shapes = describe_model(
        with_overrides(read_model_config(config.model), overrides) if overrides else config.model
    )
    require_trainable(shapes)
    plan = plan_model(config.recipe, shapes)
    if config.engine.kind != "builtin":
        require_syncable(plan, shapes)
    check_ranks(config, shapes, plan, ranks)
    return shapes, plan


def check_ranks(config: RunConfig, shapes: ModelShapes, plan: PrecisionPlan, ranks: int) -> None:
    bitwise = needs_bitwise(config, plan) if config.bitwise == "auto" else config.bitwise is True
    require_within_limits(setup_of(config, shapes, plan, bitwise=bitwise))
    if problems := sharding_problems(plan, shapes, config.parallel):
        raise InputError("\n".join(f"parallel: {problem}" for problem in problems))
    config.parallel.require_ranks(ranks)
    _check_batches(config, ranks // config.parallel.ranks_per_replica)
    if config.objective.overlong_buffer > config.rollout.max_new_tokens:
        raise InputError(
            f"objective.overlong_buffer is {config.objective.overlong_buffer}, but a response has at most "
            f"{config.rollout.max_new_tokens} tokens (rollout.max_new_tokens). Lower it."
        )
    _check_trainable_layers(config, len(shapes.layer_names))
    check_parallelism(shapes, config.parallel)


def needs_bitwise(config: RunConfig, plan: PrecisionPlan) -> bool:
    """A server quantizes its cache in no other mode."""
    return config.engine.kind != "builtin" and bool(plan.cache_formats)


def setup_of(config: RunConfig, shapes: ModelShapes, plan: PrecisionPlan, *, bitwise: bool) -> Setup:
    """A server's flags and GPUs are unknown here. `launch` and the server itself ask about those."""
    needs_plugin = config.engine.kind != "builtin" and (bitwise or config.engine.check == "digest")
    needs_plugin |= needs_bitwise(config, plan)
    return Setup(
        plan=plan,
        shapes=shapes,
        bitwise=bitwise,
        backend=config.backend,
        trainer=config.parallel,
        engine=Engine(config.engine.kind) if needs_plugin else None,
    )


def _check_batches(config: RunConfig, replicas: int) -> None:
    parts = {
        "optimizer.updates_per_step": config.optimizer.updates_per_step,
        "data-parallel replicas": replicas,
    }
    if config.parallel.virtual_stages:
        if config.optimizer.micro_batch_tokens is None:
            parts["optimizer.micro_batch_size"] = config.optimizer.micro_batch_size
        parts["parallel.pipeline"] = config.parallel.pipeline
    left = config.rollout.samples_per_step
    for size in parts.values():
        if left % size:
            listed = " x ".join(f"{size} ({name})" for name, size in parts.items())
            raise InputError(
                f"A step's {config.rollout.samples_per_step} samples do not divide by {listed}. "
                "Change rollout.prompts_per_step."
            )
        left //= size
    fewest = config.parallel.fewest_microbatches
    if config.parallel.virtual_stages and left * config.parallel.pipeline < fewest:
        raise InputError(
            f"Virtual stages need at least {fewest} microbatches in an update. Lower "
            "optimizer.micro_batch_size."
        )
    if config.sorting.warmup_steps and config.sorting.warmup_batch_size < fewest * replicas:
        raise InputError(
            f"This layout needs a sorting.warmup_batch_size of at least {fewest * replicas}. Raise it."
        )


def _check_trainable_layers(config: RunConfig, layers: int) -> None:
    if config.optimizer.trainable_layers is None:
        return
    selection = LayerSelection.parse(config.optimizer.trainable_layers)
    if selection.terms_beyond(layers) or not selection.decoder_layers(layers):
        raise InputError(
            f"optimizer.trainable_layers is '{selection}', but the model has layers 0 to {layers - 1}."
        )
    if config.recompute or config.parallel.pipeline > 1:
        raise InputError(
            "optimizer.trainable_layers cannot be combined with recompute or pipeline stages: Megatron sends "
            "no gradient into a block whose input needs none. Remove one of them."
        )
