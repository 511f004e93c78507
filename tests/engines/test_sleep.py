"""The order of requests when trainer and engine take turns."""

import time

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from tests.support.models import config_of, layout, megatron_model
from tests.support.runs import prepare
from tests.support.stand_in_server import stand_in_server

CONFIG = config_of("qwen3_moe", num_hidden_layers=2)


@pytest.fixture
def server():
    with layout(), stand_in_server(CONFIG, "nvfp4-rl") as started:
        answer, started.has_cache, started.settings = started.answer, True, {}

        def with_memory(route, body):
            if route.endswith("_memory_occupation"):
                assert body == {"tags": ["kv_cache"]} and (started.paused or started.has_cache)
                started.has_cache = route.startswith("resume")
            assert started.has_cache or route != "continue_generation", "it would compute on freed memory"
            return answer(route, body) | (started.settings if route == "server_info" else {})

        started.answer = with_memory
        yield started


def sync_to(server, folder):
    engine = SGLangEngine(server.url, transport="disk", folder=folder, check="none")
    return WeightSync(megatron_model(CONFIG), plan_model("nvfp4-rl", CONFIG), [engine], CONFIG)


def test_an_update_leaves_a_server_asleep_and_only_proved_weights_wake(server, tmp_path):
    with sync_to(server, tmp_path) as sync:
        sync.sleep()
        with pytest.raises(InputError, match="unproved"):
            sync.wake()
        for version in (1, 2):
            sync.update()
            assert (server.version, server.paused, server.has_cache) == (version, True, False)
            sync.wake()
            assert (server.paused, server.has_cache) == (False, True)
            sync.sleep()
        answer = server.answer
        server.answer = lambda route, body: (
            {"success": False} if route == "flush_cache" else answer(route, body)
        )
        with pytest.raises(RunError, match="flush_cache"):
            sync.update()
        with pytest.raises(InputError, match="unproved"):
            sync.wake()


def test_a_server_that_a_killed_run_left_asleep_gets_its_cache_back(server, tmp_path):
    server.paused, server.has_cache = True, False
    with sync_to(server, tmp_path) as sync:
        sync.update()
    assert (server.paused, server.has_cache) == (False, True)


def test_a_dead_server_does_not_keep_the_others_awake(server, tmp_path):
    with stand_in_server(CONFIG, "nvfp4-rl") as dying:
        options = {"transport": "disk", "folder": tmp_path, "check": "none"}
        engines = [SGLangEngine(one.url, **options) for one in (dying, server)]
        with WeightSync(megatron_model(CONFIG), plan_model("nvfp4-rl", CONFIG), engines, CONFIG) as sync:
            answer, dying.answer = server.answer, lambda *_: {"success": False}
            server.answer = lambda *request: time.sleep(0.1) or answer(*request)
            with pytest.raises(RunError, match=dying.url):
                sync.sleep()
            assert not server.has_cache


def test_a_server_that_would_keep_its_cache_is_refused(server, tmp_path):
    server.settings = {"device": "cuda", "enable_memory_saver": False}
    with sync_to(server, tmp_path) as sync, pytest.raises(InputError, match="--enable-memory-saver"):
        sync.sleep()
    assert not server.paused


@pytest.mark.parametrize(
    ("settings", "message"),
    [([], "is for servers"), (["engine.kind=sglang", "asynchronous.max_staleness=1"], "cannot run ahead")],
)
def test_settings_under_which_nobody_takes_turns_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, "engine.colocate=true", *settings)
