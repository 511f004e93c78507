"""Samples from servers whose digests prove that they hold the weights to be evaluated."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from megatron_nvfp4.checkpoints.packed_weights import PackedWeight, packed_weights
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.engines import engine_at, remote_sampler
from megatron_nvfp4.rl.sampling import Sampler
from megatron_nvfp4.study.evaluate.request import Request
from megatron_nvfp4.transfer.digest import Digests
from megatron_nvfp4.transfer.manifest import Manifest
from megatron_nvfp4.transfer.regions import Region, as_bytes

_CPU = torch.device("cpu")  # a GPU here may be the server's


@contextmanager
def on_servers(request: Request, plan: PrecisionPlan, version: int) -> Iterator[Sampler]:
    """No weights are sent. Meanwhile the servers refuse other runs, and label their weights `version`."""
    settings, run = request.config.engine.model_copy(update={"check": "digest"}), secrets.token_hex(6)
    logging.getLogger("httpx").setLevel(logging.WARNING)
    with ExitStack() as stack:
        held = {}
        for url in settings.urls:
            engine = stack.enter_context(closing(engine_at(url, settings, Path(), run)))
            while not engine.is_up():
                pass
            engine.connect(Manifest(plan, request.shapes, (), _CPU))
            assert engine.plugin
            held[url, engine] = engine.plugin.digests()
        regions = {region for digests in held.values() for region, _ in digests}
        expected = _digests(packed_weights(request.source, plan, request.shapes, _CPU), regions)
        for (url, engine), digests in held.items():
            for region in (region for region, digest in digests if digest != expected[region]):
                raise InputError(
                    f"{url} holds other weights than those to evaluate, first in {region.name}. Start it on "
                    "an export of them."
                )
            stack.enter_context(engine.serving_as(version))
        sampler = remote_sampler(settings, request.shapes, run)
        sampler.require_room(request.task.longest, request.config.rollout.max_new_tokens)
        yield sampler


def _digests(weights: Iterable[PackedWeight], regions: set[Region]) -> dict[Region, int]:
    places: dict[str, dict[Region, int]] = defaultdict(dict)
    for place, region in enumerate(ordered := list(regions)):
        places[region.name][region] = place
    digests = Digests(len(ordered), _CPU)
    for weight in weights:
        first = weight.expert or 0
        for name, tensor in weight.tensors():
            data = as_bytes(tensor.contiguous()[None])
            here = Region(name, "", (first, 0, 0), (first + 1, *data.shape[1:]))
            for region, place in places[name].items():
                if shared := region.overlap(here):
                    digests.add(place, data[shared.within(here)], shared.start)
    return dict(zip(ordered, digests.read(), strict=True))
