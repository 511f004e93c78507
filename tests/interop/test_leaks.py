"""After 500 syncs a trainer holds what it held before them."""

import ctypes
import gc
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from megatron_nvfp4 import RunError, apply_recipe
from megatron_nvfp4.engines.builtin import InProcessEngine
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import config_of, layout, megatron_model
from tests.support.ranks import run_on_ranks
from tests.support.stand_in_server import stand_in_server
from tests.sync.cases import Recorder

pytestmark = pytest.mark.interop

CONFIG = config_of("qwen3_moe", num_hidden_layers=2, num_experts=2)
SYNCS, WARM_UP = 500, 20
LIBC = ctypes.CDLL(None)
slow = pytest.mark.slow


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes():
    mallinfo2 = ctypes.CFUNCTYPE(Heap)(("mallinfo2", LIBC))
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo2().counts
    return mapped + in_use


def holdings():
    time.sleep(0.1)  # for a request's thread to end
    gc.collect()
    sys._clear_type_cache()
    LIBC.malloc_trim(0)  # free pages that malloc keeps would count as resident
    return {
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "tensors": sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()),
        "objects": sys.getallocatedblocks(),
        "allocated KiB": allocated_bytes() // 1024,
        "resident KiB": int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]),
    }


def growth_over(step):
    for _ in range(WARM_UP):
        step()
    holdings()
    before = holdings()
    for _ in range(SYNCS):
        step()
    return {name: count - before[name] for name, count in holdings().items()}


def assert_no_leak(growths, upstream_objects=0):
    for growth in growths:
        assert (growth["threads"], growth["files"], growth["tensors"]) == (0, 0, 0), growth
        assert growth["objects"] < (upstream_objects + 1) * SYNCS, growth
        assert growth["allocated KiB"] < SYNCS, growth
        assert growth["resident KiB"] < 4 * SYNCS, growth  # a leaked bucket would be 80 a sync


def syncs(ranks, url=None, options=None):
    with layout(expert=ranks) as parallel:
        chunks = megatron_model(CONFIG, parallel)
        plan = apply_recipe(chunks, "nvfp4-rl", quiet=True)
        if url:
            engine = SGLangEngine(url, **options)
        else:
            described = AutoConfig.for_model(**CONFIG), describe_model(CONFIG)
            engine = InProcessEngine(BuiltInSampler(*described, plan, current_device()))
        with WeightSync(chunks, plan, [engine], CONFIG, bucket_bytes=80_000, staging_bytes=1) as sync:
            growth = growth_over(sync.update)
            assert sync.version == WARM_UP + SYNCS
            return growth


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_into_the_built_in_sampler(ranks):
    assert_no_leak(run_on_ranks(ranks, syncs, ranks))


@pytest.mark.parametrize(
    ("transport", "check"),
    [("broadcast", "none"), ("tensors", "none"), pytest.param("disk", "probe", marks=slow)],
)
def test_over_http(tmp_path, transport, check):
    options = {"transport": transport, "folder": tmp_path, "check": check, "probe_tolerance": 100}
    with stand_in_server(CONFIG, "nvfp4-rl") as server:
        # Python 3.12's pathlib interns the names of each new folder for good: 130 bytes.
        assert_no_leak(run_on_ranks(1, syncs, 1, server.url, options, timeout=900), 2 * (transport == "disk"))
    assert server.version == WARM_UP + SYNCS
    assert len(list(tmp_path.iterdir())) == (transport == "disk")


def failing_syncs():
    def refuse():
        raise RunError("The engine said no.")

    def build_fail_and_close():
        with WeightSync(chunks, plan, [Recorder(1, finish=refuse)], CONFIG) as sync, pytest.raises(RunError):
            sync.update()

    with layout(expert=2) as parallel:
        chunks = megatron_model(CONFIG, parallel)
        plan = apply_recipe(chunks, "nvfp4-rl", quiet=True)
        return growth_over(build_fail_and_close)


@slow
def test_syncs_that_are_built_fail_and_are_closed():
    # PyTorch keeps a name and an empty list for each of the three process groups that a sync destroys.
    assert_no_leak(run_on_ranks(2, failing_syncs, timeout=900), upstream_objects=6)
