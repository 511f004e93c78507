"""Builds a run's sampler, and the sync that feeds it, from the `engine` section of its config."""

import logging
from typing import Any

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.engines.sglang.engine import SGLangEngine
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.setup.run import Run
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sync.weight_sync import WeightSync
from megatron_nvfp4.trainer.ranks import current_device

Sampler = BuiltInSampler | SGLangSampler


def connect_sampler(
    run: Run, chunks: list[Any], version: int, display: Display
) -> tuple[Sampler, WeightSync]:
    settings = run.config.engine
    sampler: Sampler
    engines: list[Engine]
    if settings.kind == "builtin":
        sampler = BuiltInSampler(run.hf_config, run.shapes, run.plan, current_device(), run.bitwise)
        engines = [InProcessEngine(sampler)]
    else:
        display.say(f"Waiting up to {settings.start_timeout_seconds:g} s for {', '.join(settings.urls)}.")
        logging.getLogger("httpx").setLevel(logging.WARNING)  # or it logs each of a step's requests
        sampler = SGLangSampler(settings.urls, settings.sampling_timeout_seconds, run.shapes)
        engines = [
            SGLangEngine(
                url,
                transport=settings.transport,
                folder=settings.folder or run.folder.engine_weights,
                check=settings.check,
                probe_tolerance=settings.probe_tolerance,
                timeout=settings.timeout_seconds,
                start_timeout=settings.start_timeout_seconds,
            )
            for url in settings.urls
        ]
    sync = WeightSync(
        chunks,
        run.plan,
        engines,
        run.shapes,
        version=version,
        bucket_bytes=settings.bucket_mib * 2**20,
        staging_bytes=settings.staging_mib * 2**20,
        timeout=settings.timeout_seconds,
        delta=settings.delta,
        base=settings.base,
    )
    return sampler, sync
