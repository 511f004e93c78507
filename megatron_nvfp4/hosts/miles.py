"""Makes miles' first update to each engine prove itself. Only its Megatron actors can import this.

miles has no option for an updater, so the two that send whole BF16 tensors are replaced by subclasses.
"""

from argparse import Namespace
from typing import Any

import ray
import torch.distributed as dist
from miles.backends.megatron_utils import actor
from torch import Tensor

from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.hosts.rollout import digest_table
from megatron_nvfp4.targets.engine import CONFIRM_ACTION
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE
from megatron_nvfp4.transfer.digest_table import DigestTable

type Bucket = list[tuple[str, Tensor]]


def prove_updates(args: Namespace) -> None:
    if not args.colocate and args.update_weight_transfer_mode != "broadcast":
        raise InputError(
            f"The serving plugin quantizes whole BF16 tensors, which {args.update_weight_transfer_mode} "
            "does not send. Use --update-weight-transfer-mode broadcast, or --colocate."
        )
    actor.UpdateWeightFromTensor, actor.UpdateWeightFromDistributed = ColocatedUpdater, BroadcastUpdater


class _Proving:
    _table: DigestTable | None = None

    def connect_rollout_engines(self: Any, engines: Any, *arguments: Any, **options: Any) -> None:
        """miles calls this again when it has replaced an engine."""
        if self.quantization_config:
            raise InputError(
                f"miles would quantize its updates itself, since {self.args.hf_checkpoint} is quantized. "
                "Give --hf-checkpoint the BF16 model."
            )
        self._engines = list(engines)
        self._table = digest_table(self.model, self.args.hf_checkpoint)
        super().connect_rollout_engines(engines, *arguments, **options)  # type: ignore[misc]

    def update_weights(self: Any) -> None:
        super().update_weights()  # type: ignore[misc]
        table, self._table = self._table, None
        if table and dist.get_rank() == 0:
            try:  # without the plugin, SGLang would have skipped the digests
                ray.get([engine.check_weights.remote(action=CONFIRM_ACTION) for engine in self._engines])
            except Exception as error:
                raise RunError(
                    "An engine did not confirm that it holds the trainer's bytes; its log says why. It needs "
                    f"this package, {RECIPE_VARIABLE} and {ROLLOUT_VARIABLE}=1."
                ) from error

    def _with_digests(self, bucket: Bucket) -> Bucket:
        if self._table is None:
            return bucket
        watched = list(self._table.watch(bucket))
        return [self._table.take(), *watched]  # first, since miles packs a bucket without padding


class ColocatedUpdater(_Proving, actor.UpdateWeightFromTensor):
    def _send_base_params(self, bucket: Bucket) -> Any:
        return super()._send_base_params(self._with_digests(bucket))


class BroadcastUpdater(_Proving, actor.UpdateWeightFromDistributed):
    def _update_weight_implementation(self, bucket: Bucket, pbar: Any = None) -> None:
        bucket[:] = self._with_digests(bucket)  # miles empties this very list
        super()._update_weight_implementation(bucket, pbar)
