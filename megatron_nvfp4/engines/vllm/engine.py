"""vLLM's server, through its NCCL weight transfer with packed buffers."""

import base64
import os
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from megatron_nvfp4.engines.control import VLLMControl
from megatron_nvfp4.engines.http import Refusal, Server
from megatron_nvfp4.engines.plugin import Plugin, not_bitwise
from megatron_nvfp4.engines.probe import LogprobCheck
from megatron_nvfp4.engines.remote import (
    RemoteEngine,
    choose,
    warn_if_nccl_differs,
)
from megatron_nvfp4.engines.vllm.checks import config_overrides, read_settings, require_same_config
from megatron_nvfp4.engines.vllm.nccl import Communicator
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.transfer.buckets import Bucket, FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest

# vLLM starts every tensor of a packed buffer on a multiple of this.
_ALIGNMENT = 16


class VLLMEngine(RemoteEngine):
    """A server that was started on an export of the same model and recipe.

    It needs VLLM_SERVER_DEV_MODE=1. With the serving plugin, `check` is `digest`, and it may share the
    sender's GPU, or read updates from `folder`. Without it, the server also needs
    `--weight-transfer-config '{"backend": "nccl"}'`, and `check` is `probe` or `none`, since vLLM hashes
    repacked bytes. The other arguments are those of `SGLangEngine`.
    """

    def __init__(
        self,
        url: str,
        *,
        check: str = "auto",
        probe_tolerance: float | None = None,
        sender: int | None = None,
        timeout: float = 600,
        start_timeout: float = 1800,
        folder: str | os.PathLike[str] | None = None,
        run: str | None = None,
    ) -> None:
        super().__init__(
            VLLMControl(Server("vLLM", url, timeout)), sender, probe_tolerance, start_timeout, run
        )
        self._asked = choose("check", check, ("auto", "digest", "probe", "none"))
        if folder is not None and check not in ("auto", "digest"):
            raise InputError("Only the serving plugin reads updates from a folder. Give check='digest'.")
        self._folder = None if folder is None else Path(folder).expanduser().resolve()
        self._group: Communicator | None = None
        self._able_to_sleep = False

    def _has_plugin(self) -> bool:
        return read_settings(self._server).get("quantization") == PLUGIN

    def connect(self, manifest: Manifest) -> str:
        require_within_limits(Setup(plan=manifest.plan, other_tool="vLLM"))
        self._ownership.claim()
        with self._server.reading("/get_world_size"):
            size = 1 + self._server.get("get_world_size")["world_size"]
        settings = read_settings(self._server)
        overrides = config_overrides(settings)
        self._disconnect()
        self._able_to_sleep = self._cache_may_be_gone = bool(settings.get("enable_sleep_mode"))
        has_plugin = settings.get("quantization") == PLUGIN or self._folder is not None
        self._check = self._asked if self._asked != "auto" else "digest" if has_plugin else "probe"
        self.plugin = None
        if self._check == "digest":
            self.plugin = Plugin(self._server, self._control.call, self._folder)
            try:
                self.plugin.connect(manifest, overrides)
            except Refusal as refusal:
                raise InputError(
                    f"{refusal}. Start it with the flags of `megatron-nvfp4 emit RECIPE --for vllm --plugin`."
                ) from None
            return self._check
        if manifest.bitwise:
            raise not_bitwise(self._server.name)
        require_same_config(self._server, settings, manifest.shapes)
        warn_if_nccl_differs(self._server.name, manifest.device)
        self._buffer = torch.empty(
            max(map(_aligned_size, manifest.buckets)), dtype=torch.uint8, device=manifest.device
        )
        self._group = group = Communicator(size, manifest.device)
        group_settings = {
            "nccl_unique_id_b64": base64.b64encode(group.unique_id).decode(),
            "rank_offset": 1,
            "world_size": size,
            "packed": True,
            # Larger than any bucket, so that each is one broadcast.
            "packed_buffer_size_bytes": len(self._buffer) + _ALIGNMENT,
        }
        self._server.together(
            "Forming a communicator with",
            lambda: self._server.post("init_weight_transfer_engine", {"init_info": group_settings}),
            group.join,
        )
        return self._check

    def begin(self) -> None:
        self._pause()
        if self.plugin:
            return
        try:
            self._server.post("start_weight_update")
        except Refusal:
            # A sender that died has left its update open. All that it sent is about to be replaced.
            with suppress(Refusal):
                self._server.post("finish_weight_update")
            self._server.post("start_weight_update")

    def send(self, filled: FilledBucket) -> None:
        entries, group, data = filled.bucket.entries, self._group, self._aligned(filled)
        assert group is not None
        update = {
            "names": [entry.name for entry in entries],
            "dtype_names": [str(entry.dtype).removeprefix("torch.") for entry in entries],
            "shapes": [entry.shape for entry in entries],
        }
        self._server.together(
            "The broadcast to",
            lambda: self._server.post("update_weights", {"update_info": update}),
            lambda: group.broadcast(data),
        )

    def finish(self, probe: LogprobCheck | None) -> float | None:
        if not self.plugin:
            self._server.post("finish_weight_update")
        return self._probe(probe)

    def halt(self) -> None:
        self._disconnect()  # first, to release workers that wait for a broadcast
        super().halt()

    def _disconnect(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group = None
        super()._disconnect()

    def _require_able_to_sleep(self) -> None:
        if not (self._able_to_sleep or read_settings(self._server).get("enable_sleep_mode")):
            raise InputError(
                f"{self._server.name} cannot free its KV cache. Start it with --enable-sleep-mode."
            )

    def _logprobs(self, probe: LogprobCheck, timeout: float | None) -> list[list[float]]:
        request = {"prompt": probe.sequences, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        answer = self._server.post("v1/completions", request, timeout)
        with self._server.reading("/v1/completions"):
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            return [
                [
                    ranked[str(token)]["logprob"]
                    for token, ranked in zip(tokens[1:], choice["prompt_logprobs"][1:], strict=False)
                ]
                for tokens, choice in zip(probe.sequences, choices, strict=False)
            ]

    def _aligned(self, filled: FilledBucket) -> Tensor:
        """One strided copy for each run of equally long tensors."""
        start = padding = 0
        for size, same in groupby(filled.bucket.entries, lambda entry: entry.stop - entry.start):
            run, padding = list(same), -size % _ALIGNMENT
            rows = self._buffer[start : start + len(run) * (size + padding)].view(len(run), -1)
            rows[:, :size] = filled.data[run[0].start : run[-1].stop].view(len(run), size)
            start += rows.numel()
        if self._buffer.is_cuda:
            torch.cuda.current_stream().synchronize()
        return self._buffer[: start - padding]


def _aligned_size(bucket: Bucket) -> int:
    return sum(entry.stop - entry.start + (entry.start - entry.stop) % _ALIGNMENT for entry in bucket.entries)
