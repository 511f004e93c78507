"""The model and the plan that an engine serves, read from the export that it was started on."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import LinearNumerics
from megatron_nvfp4.models.planning import plan_model, precision_of
from megatron_nvfp4.models.shapes import Linear, ModelShapes, describe_model
from megatron_nvfp4.models.weight_names import WeightNames
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.recipe.loading import recipe_from_yaml
from megatron_nvfp4.targets.checkpoint import RECORD_KEY, RECORD_VERSION
from megatron_nvfp4.targets.engine import require_plugin_can_serve

# Engines leave these out of a module's path, or order them otherwise than checkpoints do.
_WRAPPERS = re.compile(r"(?<![^.])(model|language_model|backbone|self_attn|routed_experts)\.")


def engine_key(path: str) -> str:
    return _WRAPPERS.sub("", path)


@dataclass(frozen=True)
class ServedModel:
    shapes: ModelShapes
    plan: PrecisionPlan

    @classmethod
    def read(cls, export: str, ranks: int) -> "ServedModel":
        """`ranks` share each attention layer and dense MLP."""
        shapes = describe_model(export)
        quantization = shapes.text_config.get("quantization_config")
        if quantization is None:
            return cls(shapes, plan_model("bf16", shapes))
        if RECORD_KEY not in quantization:
            raise InputError(
                f"{export} was quantized by another tool, so it holds no recipe. Serve a checkpoint that "
                "`megatron-nvfp4 export` wrote, or leave out --quantization megatron_nvfp4."
            )
        record = quantization[RECORD_KEY]
        if record.get("version") != RECORD_VERSION:
            raise InputError(f"A newer megatron_nvfp4 wrote {export}. Upgrade the engine's copy.")
        plan = plan_model(recipe_from_yaml(record["recipe"], f"{export}/config.json"), shapes)
        require_plugin_can_serve(plan, shapes, ranks)
        return cls(shapes, plan)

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
