"""SGLang's server: pause, load, check, set the version, resume."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.base import LogprobCheck, Manifest
from megatron_nvfp4.engines.http import Server, Silence
from megatron_nvfp4.engines.remote import CLEANUP_SECONDS, PROBE_TOLERANCE, RemoteEngine, choose
from megatron_nvfp4.engines.sglang.broadcast import Broadcast
from megatron_nvfp4.engines.sglang.checks import Checksums, checksums_reproducible, require_same_model
from megatron_nvfp4.engines.sglang.disk import Disk
from megatron_nvfp4.engines.sglang.tensors import Tensors
from megatron_nvfp4.engines.sglang.transport import Transport, pause
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.packing.buckets import FilledBucket


class SGLangEngine(RemoteEngine):
    """A server that was started on an export of the same model and recipe, with an admin key.

    The key comes from MEGATRON_NVFP4_ENGINE_KEY.

    Args:
        transport: `broadcast` to other GPUs; `tensors` to a server on the sender's GPU; or `disk`.
        folder: for `disk`, one that the server sees under the same path.
        check: `checksum`, `probe` or `none`. `auto` takes checksums where they can be reproduced.
        probe_tolerance: the largest mean absolute logprob gap that passes, in nats.
        sender: the trainer rank that drives this engine. Left out, engines are spread evenly.
        timeout: seconds for each request or transfer.
        start_timeout: seconds for the server to come up.
    """

    def __init__(
        self,
        url: str,
        *,
        transport: str = "broadcast",
        folder: str | os.PathLike[str] | None = None,
        check: str = "auto",
        probe_tolerance: float = PROBE_TOLERANCE,
        sender: int | None = None,
        timeout: float = 600,
        start_timeout: float = 1800,
    ) -> None:
        super().__init__(Server("SGLang", url, timeout), sender, probe_tolerance, start_timeout)
        self._asked = self._check = choose("check", check, ("auto", "checksum", "probe", "none"))
        self._transport: Transport
        if choose("transport", transport, ("broadcast", "tensors", "disk")) != "disk":
            self._transport = (Broadcast if transport == "broadcast" else Tensors)(self._server)
        elif folder is None:
            raise InputError("The disk transport needs a folder that the server can read.")
        else:
            self._transport = Disk(self._server, Path(folder).expanduser().resolve())
        self._checksums: Checksums | None = None

    def connect(self, manifest: Manifest) -> str:
        settings = self._server.get("server_info")
        require_same_model(self._server, settings, manifest)
        self._transport.connect(settings, manifest)
        if self._asked == "auto":
            self._check = "checksum" if checksums_reproducible(settings) else "probe"
        self._checksums = Checksums(manifest) if self._check == "checksum" else None
        return self._check

    def begin(self) -> None:
        self._transport.begin()

    def send(self, filled: FilledBucket) -> None:
        self._transport.send(filled)
        if self._checksums is not None:
            self._checksums.add(filled)

    def finish(self, probe: LogprobCheck | None) -> float | None:
        self._transport.end()
        self._server.post("flush_cache")
        if self._checksums is not None:
            self._checksums.require_equal(self._server)
        if self._check != "probe" or probe is None:
            return None
        self._server.post("continue_generation")
        request = {
            "input_ids": probe.sequences,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        answers: list[dict[str, Any]] = self._server.post("generate", request)
        found = [
            [token[0] for token in answer["meta_info"]["input_token_logprobs"][1:]] for answer in answers
        ]
        return probe.require_close(found, self._tolerance, self._server.name)

    def publish(self, version: int) -> None:
        self._server.post("update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        self._server.post("continue_generation")

    def halt(self) -> None:
        try:
            pause(self._server, CLEANUP_SECONDS)
        finally:
            self._transport.drop()

    def close(self) -> None:
        self._transport.drop()

    def _require_started(self) -> None:
        # One that is starting says 503 at once. One that a failed update left paused says nothing.
        with suppress(Silence):
            super()._require_started()
