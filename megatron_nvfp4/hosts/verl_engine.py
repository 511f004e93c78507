"""verl's Megatron engine under the recipe, for the actor and the reference. A critic stays in BF16."""

from typing import Any

from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.hosts.rollout import engine_quantizes, with_digests
from megatron_nvfp4.hosts.selection import select_from_environment
from megatron_nvfp4.targets.framework_limits import VERL_TRANSPORT, require_within_framework_limits
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE
from megatron_nvfp4.trainer.quantize.weight_quantizer import fixed_weights


# verl prefers an engine that names the vendor to its own, which names none.
@EngineRegistry.register(model_type="language_model", backend="megatron", vendor="nvidia")
class RecipeEngine(MegatronEngineWithLMHead):
    def _build_megatron_module(self) -> Any:
        if self.peft_cls is not None or self._qat_enabled:
            raise InputError(f"{RECIPE_VARIABLE} cannot be combined with verl's LoRA or QAT. Turn that off.")
        with select_from_environment("verl"):
            return super()._build_megatron_module()

    def forward_backward_batch(self, *arguments: Any, **options: Any) -> Any:
        with fixed_weights(self.module):
            return super().forward_backward_batch(*arguments, **options)

    def get_per_tensor_param(self, *arguments: Any, **options: Any) -> Any:
        """Always with digests: verl updates engines in groups, so this may be the first for some."""
        weights, adapter = super().get_per_tensor_param(*arguments, **options)
        if engine_quantizes():
            weights = with_digests(weights, self.module, self.model_config.local_path)
        return weights, adapter

    def get_per_tensor_param_shard(self, **options: Any) -> Any:
        if engine_quantizes():
            require_within_framework_limits("verl", {VERL_TRANSPORT: "delta_sharded"}.get)
        return super().get_per_tensor_param_shard(**options)
