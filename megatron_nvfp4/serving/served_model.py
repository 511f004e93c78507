"""The model and the plan that an engine serves, from its checkpoint and MEGATRON_NVFP4_RECIPE."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from megatron_nvfp4.checkpoints.block_fp8 import fp8_block
from megatron_nvfp4.checkpoints.hugging_face import declared_quantization
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.models.planning import plan_model, precision_of
from megatron_nvfp4.models.shapes import Linear, ModelShapes, describe_model
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.recipe import PrecisionPlan, Recipe
from megatron_nvfp4.recipe.loading import load_recipe
from megatron_nvfp4.targets.bitwise import bitwise_from_environment
from megatron_nvfp4.targets.checkpoint import exported_recipe
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.limits import Engine, Setup, require_within_limits
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE, is_switched_on
from megatron_nvfp4.transfer.manifest import forward_numerics

# Engines leave these out of a module's path, or order them otherwise than checkpoints do.
_WRAPPERS = re.compile(r"(?<![^.])(model|language_model|backbone|self_attn|routed_experts)\.")
_logger = logging.getLogger(__name__)


def engine_key(path: str) -> str:
    return _WRAPPERS.sub("", path).replace("fused_qkv_a_proj_with_mqa", "fused_qkv_a_proj")  # as in vLLM


@dataclass(frozen=True)
class ServedModel:
    shapes: ModelShapes
    plan: PrecisionPlan
    fp8_block: tuple[int, int] | None = None
    """Set if the checkpoint is in block FP8."""

    @classmethod
    def read(cls, checkpoint: str, engine: Engine) -> "ServedModel":
        shapes = describe_model(checkpoint)
        declared, exported = declared_quantization(shapes), exported_recipe(shapes, checkpoint)
        block = fp8_block(checkpoint, declared) if declared and not exported else None
        plan = _plan_of_export(checkpoint, shapes, exported) if exported else _plan_by_variable(shapes)
        if plan is None:
            _logger.warning(
                f"{checkpoint} is no export and {RECIPE_VARIABLE} is not set, so it is served in BF16."
            )
            plan = plan_model("bf16", shapes)
        bitwise = bitwise_from_environment()
        other = "another RL framework" if is_switched_on(ROLLOUT_VARIABLE, os.environ) else None
        setup = Setup(plan=plan, shapes=shapes, bitwise=bitwise, engine=engine, other_tool=other)
        require_within_limits(setup)
        return cls(shapes, plan, block)

    @cached_property
    def modules(self) -> dict[str, list[Linear]]:
        """The checkpoint's linears that each of an engine's modules holds, by `engine_key`."""
        modules = defaultdict(list)
        for linear in self.shapes.linears:
            if not linear.mtp:
                modules[engine_key(linear.engine_name)].append(linear)
        return dict(modules)

    @cached_property
    def pieces(self) -> dict[str, tuple[int, ...]]:
        """The rows of each piece, where one tensor has several: a convolution of queries, keys and values."""
        plain = {tensor.name for tensor in self.shapes.tensors}
        weights = WeightNames(self.shapes)
        return {
            name: one.order.pieces for one in weights for name in one.parts if one.order and name in plain
        }

    @property
    def forward_numerics(self) -> dict[str, str]:
        return forward_numerics(self.plan, self.shapes)

    def experts_of(self, layer: int) -> list[Linear]:
        parts = [one for one in self.shapes.linears if one.routed and one.layer == layer and not one.mtp]
        if not parts:  # SGLang's Qwen models ignore mlp_only_layers, for one
            raise InputError(
                f"The engine builds experts in layer {layer}, where the model's config has none, so it "
                "cannot serve this model. Use another engine."
            )
        return parts

    def numerics(self, linear: Linear) -> LinearNumerics:
        return precision_of(self.plan, linear).numerics

    def is_outside(self, name: str) -> bool:
        """Whether a tensor belongs to what a trainer does not update, such as a vision tower."""
        others = (*self.shapes.mtp_layer_names, *self.shapes.family.other_modules)
        return ".rotary_emb." in name or engine_key(name).startswith(
            tuple(engine_key(f"{other}.") for other in others)
        )


def quantizes_without_flag(checkpoint: str) -> bool:
    """For an engine that was given no `--quantization`. Frameworks cannot give SGLang a plugin's."""
    if not os.environ.get(RECIPE_VARIABLE):
        if is_switched_on(ROLLOUT_VARIABLE, os.environ):
            raise InputError(f"{ROLLOUT_VARIABLE} is on, and {RECIPE_VARIABLE} is not set. Set it too.")
        return False
    recipe = load_recipe(os.environ[RECIPE_VARIABLE])
    try:
        describe_model(checkpoint)
    except InputError:
        return False  # of no family that can be trained: a framework's reward model, for one
    if ROLLOUT_VARIABLE in os.environ:
        return is_switched_on(ROLLOUT_VARIABLE, os.environ)
    if recipe.precisions:
        raise InputError(
            f"{RECIPE_VARIABLE} names '{recipe.name}', but this engine would serve {checkpoint} in BF16. Add "
            f"--quantization {PLUGIN}, or unset the variable for this engine."
        )
    return False


def _plan_by_variable(shapes: ModelShapes) -> PrecisionPlan | None:
    return plan_model(name, shapes) if (name := os.environ.get(RECIPE_VARIABLE)) else None


def _plan_of_export(export: str, shapes: ModelShapes, recipe: Recipe) -> PrecisionPlan:
    plan, named = plan_model(recipe, shapes), _plan_by_variable(shapes)
    if named and forward_numerics(named, shapes) != forward_numerics(plan, shapes):
        raise InputError(
            f"{export} was exported under '{plan.recipe.name}', but {RECIPE_VARIABLE} names "
            f"'{named.recipe.name}', which computes something else. Serve the BF16 checkpoint, or unset the "
            "variable."
        )
    return plan
