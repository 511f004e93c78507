"""How much of a GPU SGLang 1.0.1 leaves for weights and KV cache. The rest is for activations and graphs."""

from collections.abc import Sequence

from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.memory import ServerLayout

_MIB, _GIB = 2**20, 2**30
# For GPUs below so many GiB: a prefill's tokens, and the largest graph's batch on under 4 GPUs and on more.
_DEFAULTS = ((20, 2048, 8, 8), (60, 4096, 128, 160), (160, 8192, 256, 512), (float("inf"), 16384, 512, 512))


class ServerMemory:
    def __init__(self, flags: Sequence[str], layout: ServerLayout, gpu_gib: float) -> None:
        self._flags, self._layout = Launch(source="job.engine_args", words=list(flags)), layout
        self._gpu = gpu_gib * _GIB
        _, self._prefill, *batches = next(row for row in _DEFAULTS if gpu_gib < row[0])
        requests = self._flags.number("--max-running-requests", default=0)
        batch = max(requests // layout.attention_groups, 1) if requests else batches[layout.gpus >= 4]
        self._batch = self._flags.number("--cuda-graph-max-bs-decode", default=batch)

    @property
    def padding(self) -> float:
        """Under data-parallel attention, each graph has rows for the batches of all groups."""
        groups = self._layout.attention_groups
        return (groups > 1) * self._batch * groups * (4.5 if self._batch > 300 else 3) * _MIB

    @property
    def room(self) -> float:
        if (share := self._flags.literal("--mem-fraction-static")) is not None:
            try:
                return float(share) * self._gpu
            except ValueError:
                raise InputError(f"--mem-fraction-static is '{share}'. Give a number below 1.") from None
        whole_prompts = self._flags.literal("--chunked-prefill-size") == "-1"
        prefill = (
            16384 if whole_prompts else self._flags.number("--chunked-prefill-size", default=self._prefill)
        )
        reserve = (512 + 1.5 * max(prefill, 2048) + 128 * self._layout.gpus + 2 * self._batch) * _MIB
        return self._gpu - max(reserve + self.padding, 10 * _GIB * (self._gpu > 60 * _GIB))
