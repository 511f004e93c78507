"""Engines' settings, and what needs no running server. tests/interop has the rest."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.tensors import Tensors
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from tests.support.models import config_of, layout, megatron_model
from tests.support.runs import prepare, train
from tests.sync.cases import Recorder


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("localhost:30000", {}, "Write it like http://"),
        ("http://me:secret@127.0.0.1:1", {}, "must not hold a user or password"),
        ("http://127.0.0.1:1", {"transport": "tensor"}, "Did you mean 'tensors'"),
        ("http://127.0.0.1:1", {"transport": "disk"}, "needs a folder"),
        ("http://127.0.0.1:1", {"timeout": 0}, "above zero"),
    ],
)
def test_bad_settings_are_refused(url, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        SGLangEngine(url, **options)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["engine.kind=sglang"], "engine.urls is empty"),
        (["engine.urls=[http://127.0.0.1:1]"], "Set engine.kind=sglang"),
        (["engine.kind=sglang", "engine.urls=[http://127.0.0.1:1, http://127.0.0.1:1/]"], "twice"),
        (["engine.kind=sglang", "engine.urls=[http://me:secret@127.0.0.1:1]"], "no user or password"),
    ],
)
def test_bad_run_configs_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, *settings)


def test_train_gives_up_on_a_server_that_never_starts(tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(RunError, match=rf"SGLang at {url} was not ready within 0\.1 s"):
            train(tmp_path, "engine.kind=sglang", f"engine.urls=[{url}]", "engine.start_timeout_seconds=0.1")


@contextmanager
def server_that_repeats_the_key():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(400)
            self.end_headers()
            self.wfile.write(self.headers["Authorization"].encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def test_no_message_shows_the_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "open-sesame\n")
    with server_that_repeats_the_key() as url, pytest.raises(RunError, match=r"HTTP 400: Bearer \[key\]$"):
        Server("SGLang", url, 5).get("health")


def test_a_rank_of_sglang_is_told_of_its_own_experts_under_its_own_names():
    config = config_of("qwen3_moe")
    with (
        layout(),
        WeightSync(megatron_model(config), plan_model("mxfp8", config), [Recorder()], config) as sync,
    ):
        transport, [filled] = (
            Tensors(None, None),
            sync._packer.filled,
        )
        transport.connect({"tp_size": 4, "ep_size": 2, "pp_size": 1, "device": "cpu"}, sync._manifest)
    entries = transport._entries(filled)
    shares = [{entry.expert for entry in transport._wanted(entries, rank)} - {None} for rank in range(4)]
    assert shares == [{0, 1}, {0, 1}, {2, 3}, {2, 3}]
    assert {entry.name.rpartition(".")[2] for entry in entries} == {"weight", "weight_scale_inv"}
