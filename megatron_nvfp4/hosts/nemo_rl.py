"""For NeMo-RL's `policy.worker_extension_cls_fqn`. Only its Megatron workers can import this."""

from collections.abc import Iterator
from typing import Any

import ray
import torch
from nemo_rl.models.policy.utils import get_runtime_env_for_policy_worker
from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl
from torch import Tensor


@ray.remote(runtime_env=get_runtime_env_for_policy_worker("megatron_policy_worker"))
class PolicyWorker(MegatronPolicyWorkerImpl):
    """Builds the policy and its reference under the recipe that MEGATRON_NVFP4_RECIPE names."""

    _blank_digests: tuple[str, Tensor] | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        from megatron_nvfp4.hosts.rollout import refuse_bf16_rollout
        from megatron_nvfp4.hosts.selection import select_from_environment

        select_from_environment("nemo-rl")
        if _samples_in_bf16(config.get("generation") or {}):
            refuse_bf16_rollout("nemo-rl")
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


def _samples_in_bf16(generation: dict[str, Any]) -> bool:
    """With the Megatron back end, the trainer's own model samples."""
    own_nvfp4 = (generation.get("nvfp4_pertoken_rollout") or {}).get("enabled") or generation.get("quant_cfg")
    in_fp8 = (generation.get("vllm_cfg") or {}).get("precision") == "fp8"
    return generation.get("backend") in ("vllm", "sglang") and not (own_nvfp4 or in_fp8)
