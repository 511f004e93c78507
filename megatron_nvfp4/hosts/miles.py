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
from megatron_nvfp4.targets.engine import CONFIRM_ACTION, UNCONFIRMED
from megatron_nvfp4.targets.framework_limits import MILES_TRANSPORT, require_within_framework_limits
from megatron_nvfp4.transfer.digest_table import DigestTable

type Bucket = list[tuple[str, Tensor]]


def prove_updates(args: Namespace) -> None:
    if not args.colocate:
        require_within_framework_limits("miles", {MILES_TRANSPORT: args.update_weight_transfer_mode}.get)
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
                raise RunError(UNCONFIRMED) from error

    def _with_digests(self, bucket: Bucket) -> Bucket:
        if self._table is None:
            return bucket
        return [*self._table.watch(bucket), self._table.take()]


class ColocatedUpdater(_Proving, actor.UpdateWeightFromTensor):
    def _send_base_params(self, bucket: Bucket) -> Any:
        return super()._send_base_params(self._with_digests(bucket))


class BroadcastUpdater(_Proving, actor.UpdateWeightFromDistributed):
    def _update_weight_implementation(self, bucket: Bucket, pbar: Any = None) -> None:
        bucket[:] = self._with_digests(bucket)  # miles empties this very list
        super()._update_weight_implementation(bucket, pbar)
