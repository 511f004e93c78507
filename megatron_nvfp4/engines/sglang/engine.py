"""SGLang's server: pause, load, check, set the version, resume."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.control import SGLangControl
from megatron_nvfp4.engines.http import Server, Silence
from megatron_nvfp4.engines.plugin import Plugin, not_bitwise
from megatron_nvfp4.engines.probe import LogprobCheck
from megatron_nvfp4.engines.remote import RemoteEngine, choose
from megatron_nvfp4.engines.sglang.broadcast import Broadcast
from megatron_nvfp4.engines.sglang.checks import (
    config_overrides,
    read_settings,
    require_same_distribution,
    require_same_model,
)
from megatron_nvfp4.engines.sglang.checksums import ChangedChecksums, Checksums, checksums_reproducible
from megatron_nvfp4.engines.sglang.disk import Disk
from megatron_nvfp4.engines.sglang.tensors import Tensors, shares_our_gpu
from megatron_nvfp4.engines.sglang.transport import Transport
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.targets.engine import PLUGIN
from megatron_nvfp4.targets.limits import Setup, require_within_limits
from megatron_nvfp4.transfer.buckets import FilledBucket
from megatron_nvfp4.transfer.manifest import Manifest


class SGLangEngine(RemoteEngine):
    """A server that was started on an export of the same model and recipe, with an admin key.

    The key comes from MEGATRON_NVFP4_ENGINE_KEY.

    Args:
        transport: `broadcast` to other GPUs; `tensors` to a server on the sender's GPU; or `disk`. `auto`
            chooses one of the first two. With the serving plugin, each pair of ranks makes that choice.
        folder: for `disk`, one that the server sees under the same path.
        check: `digest`, `checksum`, `probe` or `none`. `auto` takes the first that the server allows.
            Only `digest`, which needs the serving plugin, sends differences.
        probe_tolerance: the largest mean absolute logprob gap that passes, in nats. Left out, it follows
            from the gap of the first weights.
        sender: the trainer rank that drives this engine. Left out, engines are spread evenly.
        timeout: seconds for each request or transfer.
        start_timeout: seconds for the server to come up.
        run: letters and digits that no other run has. Until the sync closes, the server then refuses other
            runs, and adds this to the number of its weights' version.
    """

    def __init__(
        self,
        url: str,
        *,
        transport: str = "auto",
        folder: str | os.PathLike[str] | None = None,
        check: str = "auto",
        probe_tolerance: float | None = None,
        sender: int | None = None,
        timeout: float = 600,
        start_timeout: float = 1800,
        run: str | None = None,
    ) -> None:
        super().__init__(
            SGLangControl(Server("SGLang", url, timeout)), sender, probe_tolerance, start_timeout, run
        )
        self._asked = self._check = choose("check", check, ("auto", "digest", "checksum", "probe", "none"))
        self._way = choose("transport", transport, ("auto", "broadcast", "tensors", "disk"))
        self._folder, self._able_to_sleep = None, False
        self._transport: Transport = (Tensors if transport == "tensors" else Broadcast)(
            self._server, self._pause
        )
        if transport == "disk":
            if folder is None:
                raise InputError("The disk transport needs a folder that the server can read.")
            self._folder = Path(folder).expanduser().resolve()
            self._transport = Disk(self._server, self._pause, self._folder)
        self._checksums: Checksums | ChangedChecksums | None = None

    def _has_plugin(self) -> bool:
        return read_settings(self._server).get("quantization") == PLUGIN

    def connect(self, manifest: Manifest) -> str:
        self._ownership.claim()
        settings = read_settings(self._server)
        require_same_distribution(self._server, settings)
        self._cache_may_be_gone = _can_sleep(settings)
        has_plugin = settings.get("quantization") == PLUGIN
        self.plugin = None
        if has_plugin and self._asked in ("auto", "digest"):
            self.plugin = Plugin(self._server, self._control.call, self._folder)
            self.plugin.connect(manifest, config_overrides(self._server, settings))
            self._check, self._checksums = "digest", None
            return self._check
        if has_plugin and not str(settings.get("version")).startswith("0."):
            Plugin(self._server, self._control.call, None).require_same_cache(manifest)
        else:
            require_within_limits(
                Setup(plan=manifest.plan, other_tool="SGLang before 1.0 or without the plugin")
            )
        if manifest.bitwise and not has_plugin:
            raise not_bitwise(self._server.name)
        if self._asked == "digest":
            raise InputError(
                f"The digest check needs the serving plugin, and {self._server.name} runs without it. Start "
                "it with the flags of `megatron-nvfp4 emit RECIPE --for sglang --plugin`."
            )
        require_same_model(self._server, settings, manifest)
        if self._way == "auto":
            kind = Tensors if shares_our_gpu(self._server, settings) else Broadcast
            if not isinstance(self._transport, kind):
                self._transport = kind(self._server, self._pause)
        self._transport.connect(settings, manifest)
        if self._asked == "auto":
            self._check = "checksum" if checksums_reproducible(settings) else "probe"
        if self._check == "checksum":
            self._checksums = Checksums(manifest)
        elif self._asked == "auto":
            self._checksums = ChangedChecksums(manifest, self._checksums)
        return self._check

    def begin(self) -> None:
        if self.plugin:
            self._pause()
        else:
            self._transport.begin()

    def send(self, filled: FilledBucket) -> None:
        self._transport.send(filled)
        if self._checksums is not None:
            self._checksums.add(filled)

    def finish(self, probe: LogprobCheck | None) -> float | None:
        if not self.plugin:
            self._transport.end()
        self._control.flush()
        if self._checksums is not None:
            self._checksums.verify(self._server)
        return self._probe(probe)

    def close(self) -> None:
        super().close()
        self._transport.close()

    def _disconnect(self) -> None:
        self._transport.drop()
        super()._disconnect()

    def _require_able_to_sleep(self) -> None:
        self._able_to_sleep = self._able_to_sleep or _can_sleep(read_settings(self._server))
        if not self._able_to_sleep:
            raise InputError(
                f"{self._server.name} would keep its KV cache while the trainer needs that memory. Start it "
                "with --enable-memory-saver."
            )

    def _logprobs(self, probe: LogprobCheck, timeout: float | None) -> list[list[float]]:
        request = {
            "input_ids": probe.sequences,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        answers: list[dict[str, Any]] = self._server.post("generate", request, timeout)
        with self._server.reading("/generate"):
            return [
                [token[0] for token in answer["meta_info"]["input_token_logprobs"][1:]] for answer in answers
            ]

    def _require_started(self) -> None:
        # One that is starting says 503 at once. One that a failed update left paused says nothing.
        with suppress(Silence):
            super()._require_started()


def _can_sleep(settings: dict[str, Any]) -> bool:
    """Without its memory saver, SGLang answers that it has released memory, and keeps it."""
    return settings["device"] == "cpu" or bool(settings.get("enable_memory_saver"))
