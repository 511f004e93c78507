"""For NeMo-RL's `policy.worker_extension_cls_fqn`. Only its Megatron workers can import this."""

from collections.abc import Iterator
from typing import Any

import ray
import torch
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl
from torch import Tensor

from megatron_nvfp4.targets.framework_limits import require_within_framework_limits
from megatron_nvfp4.targets.nemo_rl import ENGINE, PER_TOKEN_ROLLOUT


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class PolicyWorker(MegatronPolicyWorkerImpl):
    """Builds the policy and its reference under the recipe that MEGATRON_NVFP4_RECIPE names."""

    _blank_digests: tuple[str, Tensor] | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        from megatron_nvfp4.hosts.selection import select_from_environment

        select_from_environment("nemo-rl")
        _require_recipe_in_engine(config)
        super().__init__(config, *args, **kwargs)

    def prepare_refit_info(self) -> Any:
        described = super().prepare_refit_info()
        self._blank_digests = None  # that pass sent nothing
        return described

    def _iter_params_with_optional_kv_scales(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """Each refit must send the same tensors, so after the first the digests are zeros."""
        from megatron_nvfp4.hosts.rollout import engine_quantizes, with_digests

        weights = super()._iter_params_with_optional_kv_scales(*args, **kwargs)
        if not engine_quantizes():
            yield from weights
        elif self._blank_digests:
            yield from weights
            yield self._blank_digests
        else:
            for name, tensor in with_digests(weights, self.model, self.cfg["model_name"]):
                yield name, tensor
            self._blank_digests = name, torch.zeros_like(tensor)


def _require_recipe_in_engine(config: dict[str, Any]) -> None:
    from megatron_nvfp4.hosts.rollout import engine_quantizes, require_recipe_s_format

    def value_of(key: str) -> Any:
        value: Any = {"policy": config}
        for name in key.split("."):
            value = (value or {}).get(name)
        return value

    if engine_quantizes():
        require_within_framework_limits("nemo-rl", value_of)
    elif value_of("policy.generation.backend") not in (None, "megatron"):  # there the policy itself samples
        served = "bf16"
        if value_of(PER_TOKEN_ROLLOUT) or value_of("policy.generation.quant_cfg"):
            served = "nvfp4"
        elif value_of(f"{ENGINE}.precision") == "fp8":
            served = "mxfp8" if value_of(f"{ENGINE}.is_mx") else "fp8"
        require_recipe_s_format("nemo-rl", served)
