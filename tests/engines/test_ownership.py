"""Two runs that name one server, and what a killed run leaves behind."""

import logging
import socket
import threading

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.engines import http, remote
from megatron_nvfp4.engines.ownership import version_in
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from tests.support.models import config_of, layout, megatron_model
from tests.support.plugin_engine import PluginEngine
from tests.support.stand_in_server import stand_in_server

CONFIG = config_of("qwen3_moe", num_hidden_layers=2)


@pytest.fixture
def server():
    with layout(), stand_in_server(CONFIG, "nvfp4-rl") as started:
        yield started


def sync_to(engine):
    return WeightSync(megatron_model(CONFIG), plan_model("nvfp4-rl", CONFIG), [engine], CONFIG)


def engine_of(server, folder, run=None, **options):
    return SGLangEngine(server.url, transport="disk", folder=folder, check="none", run=run, **options)


@pytest.mark.parametrize("second", ["b", None])
def test_a_live_run_keeps_its_server_and_gives_it_back(server, tmp_path, second):
    with sync_to(engine_of(server, tmp_path, "a")) as sync:
        for version in (1, 2):
            with pytest.raises(InputError, match="in use by another run"):
                sync_to(engine_of(server, tmp_path, second))
            assert sync.update().version == server.version == version and not server.paused
    assert server.label == "2"
    with sync_to(engine_of(server, tmp_path, second)) as sync:
        sync.update()


def test_a_run_that_does_not_answer_loses_its_server_and_leaves_the_new_owner_alone(server, tmp_path):
    first = engine_of(server, tmp_path, "a")
    with sync_to(first) as sync:
        sync.update()
        with socket.create_server(("127.0.0.1", 0)) as unused:
            server.label = f"1 (run a at 127.0.0.1:{unused.getsockname()[1]})"
        with sync_to(engine_of(server, tmp_path, "b")) as other:
            other.update()
            assert version_in(server.label, "b", first._server) == 1
            for action in (sync.update, lambda: version_in(server.label, "a", first._server)):
                with pytest.raises(RunError, match="Another run has taken over"):
                    action()
            sync.close()
            assert "run b" in server.label and not server.paused


@pytest.mark.parametrize("plugin", [False, True])
def test_only_the_updates_of_live_syncs_stay_on_disk(server, tmp_path, plugin):
    def engine():
        return PluginEngine(CONFIG, "nvfp4-rl", folder=tmp_path) if plugin else engine_of(server, tmp_path)

    users = ["notes", "weights-final", "weights-0123"]
    for name in (*users, "weights-0123456789ab", "weights-0123456789abcdef", ".weights-0123456789ab.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()

    def updates():
        assert all((tmp_path / name / "file").exists() for name in users)
        return len(list(tmp_path.iterdir())) - len(users)

    with sync_to(engine()) as first, sync_to(engine()) as second:
        for sync in (first, second, first):
            sync.update()
        assert updates() == 2
    with sync_to(engine()) as sync:
        sync.update()
    assert updates() == 1


def test_a_wait_names_its_server(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(http, "SECONDS_BEFORE_NOTICE", 0.05)
    monkeypatch.setattr(remote, "SECONDS_BEFORE_NOTICE", 0.05)
    with caplog.at_level(logging.WARNING), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(RunError, match="was not ready"):
            sync_to(SGLangEngine(url, start_timeout=0.8))
        server.hangs_at = "server_info"
        threading.Thread(
            target=lambda: (server.hung.wait(), server.released.wait(0.3), server.released.set())
        ).start()
        sync_to(engine_of(server, tmp_path)).close()
    assert caplog.text.count(f"Waiting up to 0.8 s for SGLang at {url} to start") == 1
    assert f"Waiting up to 600 s for SGLang at {server.url} to answer /server_info" in caplog.text
