"""SGLang's server: pause, load, check, set the version, resume."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.base import LogprobCheck, Manifest
from megatron_nvfp4.engines.http import Server, Silence
from megatron_nvfp4.engines.plugin import Plugin, not_bitwise
from megatron_nvfp4.engines.remote import CLEANUP_SECONDS, PROBE_TOLERANCE, RemoteEngine, choose
from megatron_nvfp4.engines.sglang.broadcast import Broadcast
from megatron_nvfp4.engines.sglang.checks import read_settings, require_same_model
from megatron_nvfp4.engines.sglang.checksums import ChangedChecksums, Checksums, checksums_reproducible
from megatron_nvfp4.engines.sglang.disk import Disk
from megatron_nvfp4.engines.sglang.tensors import Tensors, shares_our_gpu
from megatron_nvfp4.engines.sglang.transport import Transport, pause
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.packing.buckets import FilledBucket
from megatron_nvfp4.targets.engine import PLUGIN


class SGLangEngine(RemoteEngine):
    """A server that was started on an export of the same model and recipe, with an admin key.

    The key comes from MEGATRON_NVFP4_ENGINE_KEY.

    Args:
        transport: `broadcast` to other GPUs; `tensors` to a server on the sender's GPU; or `disk`. `auto`
            chooses one of the first two. With the serving plugin, each pair of ranks makes that choice.
        folder: for `disk`, one that the server sees under the same path.
        check: `digest`, `checksum`, `probe` or `none`. `auto` takes the first that the server allows.
            Only `digest`, which needs the serving plugin, sends differences.
        probe_tolerance: the largest mean absolute logprob gap that passes, in nats.
        sender: the trainer rank that drives this engine. Left out, engines are spread evenly.
        timeout: seconds for each request or transfer.
        start_timeout: seconds for the server to come up.
    """

    def __init__(
        self,
        url: str,
        *,
        transport: str = "auto",
        folder: str | os.PathLike[str] | None = None,
        check: str = "auto",
        probe_tolerance: float = PROBE_TOLERANCE,
        sender: int | None = None,
        timeout: float = 600,
        start_timeout: float = 1800,
    ) -> None:
        super().__init__(Server("SGLang", url, timeout), sender, probe_tolerance, start_timeout)
        self._asked = self._check = choose("check", check, ("auto", "digest", "checksum", "probe", "none"))
        self._way = choose("transport", transport, ("auto", "broadcast", "tensors", "disk"))
        self._folder = None
        self._transport: Transport = (Tensors if transport == "tensors" else Broadcast)(self._server)
        if transport == "disk":
            if folder is None:
                raise InputError("The disk transport needs a folder that the server can read.")
            self._folder = Path(folder).expanduser().resolve()
            self._transport = Disk(self._server, self._folder)
        self._checksums: Checksums | ChangedChecksums | None = None

    def connect(self, manifest: Manifest) -> str:
        settings = read_settings(self._server)
        has_plugin = settings.get("quantization") == PLUGIN
        self.plugin = None
        if has_plugin and self._asked in ("auto", "digest"):
            self.plugin = Plugin(self._server, self._ask_plugin, self._folder)
            self.plugin.connect(manifest)
            self._check, self._checksums = "digest", None
            return self._check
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
                self._transport = kind(self._server)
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
            pause(self._server)
        else:
            self._transport.begin()

    def send(self, filled: FilledBucket) -> None:
        self._transport.send(filled)
        if self._checksums is not None:
            self._checksums.add(filled)

    def finish(self, probe: LogprobCheck | None) -> float | None:
        if not self.plugin:
            self._transport.end()
        self._server.post("flush_cache")
        if self._checksums is not None:
            self._checksums.verify(self._server)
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
        with self._server.reading("/generate"):
            found = [
                [token[0] for token in answer["meta_info"]["input_token_logprobs"][1:]] for answer in answers
            ]
            return probe.require_close(found, self._tolerance, self._server.name)

    def publish(self, version: int) -> None:
        self._server.post("update_weight_version", {"new_version": str(version), "abort_all_requests": False})
        if self.plugin:
            self.plugin.accept()
        self._server.post("continue_generation")

    def halt(self) -> None:
        try:
            pause(self._server, CLEANUP_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        self._transport.drop()
        if self.plugin:
            self.plugin.leave(CLEANUP_SECONDS)

    def _ask_plugin(self, request: dict[str, Any], timeout: float | None) -> list[Any]:
        body = {"action": PLUGIN, "selector": "target", "names": [json.dumps(request)]}
        ranks = self._server.post("weights_checker", body, timeout)["ranks"]
        return [json.loads(rank["checksums"][PLUGIN]) for rank in ranks]

    def _require_started(self) -> None:
        # One that is starting says 503 at once. One that a failed update left paused says nothing.
        with suppress(Silence):
            super()._require_started()
