"""Whatever an engine answers, the result is right or is an error that names the engine."""

import copy
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron_nvfp4 import RunError
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.sglang.checks import read_settings
from megatron_nvfp4.engines.sglang.checksums import read_checksums
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.sampler.types import Request, SamplingParams
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from tests.support.models import config_of, layout, megatron_model
from tests.support.stand_in_server import stand_in_server
from tests.sync.cases import nudge

CONFIG = config_of("qwen3_moe", num_hidden_layers=2)
SETTINGS = {"device": "cuda", "tp_size": 1, "pp_size": 1, "ep_size": 1, "dp_size": 1}
RESPONSE = {
    "finish_reason": {"type": "length"},
    "output_token_logprobs": [[-0.5, 7, None], [-1.5, 8, None]],
    "completion_tokens": 2,
    "weight_version": "3",
}


@contextmanager
def answering(body, length=None, seconds_a_byte=0):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % (length or len(data)))
                for place in range(len(data)):
                    self.wfile.write(data[place : place + 1])
                    time.sleep(seconds_a_byte)

        do_GET = do_POST = reply

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield Server("SGLang", f"http://127.0.0.1:{server.server_port}", 0.3 if seconds_a_byte else 30)


def generate(server):
    settings = SamplingParams(
        temperature=1, max_new_tokens=2, batch_size=1, stop_tokens=frozenset(), return_routes=False
    )
    return SGLangSampler([], 1, describe_model(CONFIG))._generate(server, [Request([1, 2], 0)], settings)


def response_with(**changes):
    fields = copy.deepcopy(RESPONSE) | changes
    return [{"meta_info": {name: value for name, value in fields.items() if value is not None}}]


@pytest.mark.parametrize("body", [b"<html>Welcome</html>", b"", b"null", b'"ok"', b'{"success": tr'])
def test_a_200_that_is_not_the_engine_s_json_is_no_success(body):
    with answering(body) as server, pytest.raises(RunError, match="other than the engine's JSON"):
        server.post("update_weights_from_disk")


def test_an_answer_that_trickles_times_out():
    with (
        answering(b" " * 100 + b"{}", seconds_a_byte=0.05) as server,
        pytest.raises(RunError, match=r"did not answer /generate within 0\.3 s"),
    ):
        server.post("generate")


def test_an_answer_that_is_cut_off_names_the_engine():
    with answering(b'[{"meta', length=99) as server, pytest.raises(RunError, match=r"SGLang at .* /generate"):
        generate(server)


def test_a_sound_response_is_taken():
    with answering(response_with()) as server:
        [sample] = generate(server)
    assert (sample.response, sample.logprobs) == ([7, 8], [-0.5, -1.5])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "0 responses for 1 prompts"),
        (response_with() * 2, "2 responses for 1 prompts"),
        ({"text": "a"}, "cannot be read"),
        ([{}], "lacks 'meta_info'"),
        (response_with(weight_version=None), "lacks 'weight_version'"),
        (response_with(weight_version="default"), "Was it restarted"),
        (response_with(prompt_tokens=1), "cut a prompt of 2 tokens"),
        (response_with(output_token_logprobs=[[-1, 7]], completion_tokens=1), "cut a response off after 1"),
        (response_with(completion_tokens=3), "not one for each token"),
        (response_with(output_token_logprobs=[[-1, 7]] * 3, completion_tokens=3), "not one for each token"),
        (response_with(output_token_logprobs=[[-1], [-1]]), "cannot be read"),
        (response_with(output_token_logprobs=[[None, 7], [-1, 8]]), "NaN or Inf"),
        (response_with(output_token_logprobs=[["-1", 7], [-1, 8]]), "cannot be read"),
        (response_with(finish_reason={"type": "abort", "message": "full"}), "gave up on a request: full"),
        *(
            (response_with(output_token_logprobs=[[-1, 7], [-1, token]]), "the vocabulary has")
            for token in (CONFIG["vocab_size"], -1, 7.5, "7", True)
        ),
    ],
)
def test_an_unsound_response_is_refused(body, message):
    with answering(body) as server, pytest.raises(RunError, match=f"SGLang at .*{message}"):
        generate(server)


@pytest.mark.parametrize(
    ("read", "body", "message"),
    [
        *(
            (read_settings, {key: SETTINGS[key] for key in SETTINGS if key != gone}, gone)
            for gone in SETTINGS
        ),
        (read_settings, SETTINGS | {"tp_size": "2"}, "tp_size is '2'"),
        (read_settings, [SETTINGS], "cannot be read"),
        (read_checksums, {"ranks": []}, "lists no rank"),
        (read_checksums, {"ranks": [{}]}, "lacks 'checksums'"),
    ],
)
def test_a_missing_or_mistyped_field_is_named(read, body, message):
    with answering(body) as server, pytest.raises(RunError, match=f"SGLang at .*{message}"):
        read(server)


@pytest.mark.parametrize("skips_experts", [False, True])
def test_a_gpu_server_s_checksums_must_change_with_the_bytes(tmp_path, skips_experts):
    with layout(), stand_in_server(CONFIG, "nvfp4-rl") as server:
        answer = server.answer

        def as_on_a_gpu(route, body):
            for name in server.parameters if route == "update_weights_from_disk" else ():
                server.parameters[name] += "" if skips_experts and ".experts." in name else "changed"
            return SETTINGS if route == "server_info" else answer(route, body)

        server.answer, chunks = as_on_a_gpu, megatron_model(CONFIG)
        engine = SGLangEngine(server.url, transport="disk", folder=tmp_path, probe_tolerance=100)
        with WeightSync(chunks, plan_model("nvfp4-rl", CONFIG), [engine], CONFIG) as sync:
            assert [sync.update().version for _ in range(2)] == [1, 2]  # no byte changes between these
            nudge(chunks, 0.5)
            if not skips_experts:
                assert sync.update().version == 3
                return
            for _ in range(2):
                with pytest.raises(
                    RunError, match=r"ignored a part of the update: .*layers\.0\.mlp\.experts"
                ):
                    sync.update()
                assert (server.version, server.paused) == (2, True)
