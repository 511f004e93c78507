"""Builds a run's sampler, and the sync that feeds it, from the `engine` section of its config."""

import logging
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.engines.remote import RemoteEngine
from megatron_nvfp4.engines.sampling import RemoteSampler
from megatron_nvfp4.engines.sglang.engine import SGLangEngine
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.engines.vllm.engine import VLLMEngine
from megatron_nvfp4.engines.vllm.sampling import VLLMSampler
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.sampling import Sampler
from megatron_nvfp4.rl.setup.config import EngineSettings
from megatron_nvfp4.rl.setup.policy_spec import PolicySpec
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sync.weight_sync import WeightSync
from megatron_nvfp4.trainer.ranks import current_device, gather_from_all, on_first_rank


def connect_sampler(
    settings: EngineSettings,
    policy: PolicySpec,
    chunks: list[Any],
    version: int,
    disk_folder: Path,
    display: Display,
    lengths: tuple[int, int],
) -> tuple[Sampler, WeightSync]:
    """`lengths` are those of the longest prompt and response. The settings may name another `disk_folder`."""
    sampler: Sampler
    engines: list[Engine]
    if settings.kind == "builtin":
        sampler = BuiltInSampler(
            policy.hf_config, policy.shapes, policy.plan, current_device(), policy.bitwise
        )
        engines = [InProcessEngine(sampler)]
    else:
        display.say(f"Waiting up to {settings.start_timeout_seconds:g} s for {', '.join(settings.urls)}.")
        logging.getLogger("httpx").setLevel(logging.WARNING)  # or it logs each of a step's requests
        run = gather_from_all(secrets.token_hex(6))[0]
        sampler = remote_sampler(settings, policy.shapes, run)
        engines = [engine_at(url, settings, disk_folder, run) for url in settings.urls]
    sync = WeightSync(
        chunks,
        policy.plan,
        engines,
        policy.shapes,
        version=version,
        bucket_bytes=settings.bucket_mib * 2**20,
        staging_bytes=settings.staging_mib * 2**20,
        timeout=settings.timeout_seconds,
        delta=settings.delta,
        base=settings.base,
    )
    try:
        if isinstance(sampler, RemoteSampler):
            on_first_rank(partial(sampler.require_room, *lengths))
    except InputError:
        sync.close()
        raise
    return sampler, sync


def put_to_sleep(settings: EngineSettings) -> None:
    """Waits for the servers, and has them free their KV caches."""

    def sleep(url: str) -> None:
        engine = engine_at(url, settings, Path(), None)  # it is sent no update, so it needs no folder
        while not engine.is_up():
            pass
        engine.sleep()

    for asked in [in_background(partial(sleep, url)) for url in settings.urls]:
        asked.result()


def remote_sampler(settings: EngineSettings, shapes: ModelShapes, run: str) -> RemoteSampler:
    kind = SGLangSampler if settings.kind == "sglang" else VLLMSampler
    return kind(settings.urls, settings.sampling_timeout_seconds, shapes, run)


def why_servers_are_not_bitwise(settings: EngineSettings) -> str | None:
    """Waits for them. All ranks call this together, and get the same answer."""
    logging.getLogger("httpx").setLevel(logging.WARNING)
    waiting = [engine_at(url, settings, Path(), None) for url in settings.urls]  # they are sent no update
    reasons: list[str | None] = []

    def ask() -> None:
        if waiting[0].is_up():
            reasons.append(waiting.pop(0).why_not_bitwise(current_device()))

    # In short rounds, so that no rank waits long in a collective.
    while len(known := gather_from_all(reasons)[0]) < len(settings.urls):
        on_first_rank(ask)
    return next(filter(None, known), None)


def engine_at(url: str, settings: EngineSettings, disk_folder: Path, run: str | None) -> RemoteEngine:
    folder = (settings.folder or disk_folder) if settings.transport == "disk" else None
    options: dict[str, Any] = {
        "folder": folder,
        "check": settings.check,
        "probe_tolerance": settings.probe_tolerance,
        "timeout": settings.timeout_seconds,
        "start_timeout": settings.start_timeout_seconds,
        "run": run,
    }
    if settings.kind == "vllm":
        return VLLMEngine(url, **options)
    return SGLangEngine(url, transport=settings.transport, **options)
