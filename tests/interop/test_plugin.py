"""The installed serving plugin, in real SGLang servers on the CPU."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.cli import main
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.engines.sglang.transport import Transport
from megatron_nvfp4.files.hub import model_folder
from megatron_nvfp4.models import describe_model, read_model_config
from megatron_nvfp4.sampler.types import Request, SamplingParams
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from tests.interop.environments import sglang_python
from tests.interop.served import (
    SMALL,
    TOKENS,
    gap,
    head_misnamed,
    load,
    scales_typed_as_bytes,
    start,
    sync_from_ranks,
    two_sets_of_weights,
    with_key,
)
from tests.interop.sglang_server import KEY, SGLangServer, environment
from tests.support.mishaps import MISHAPS, Mishap
from tests.support.models import layout
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_in, train
from tests.sync.cases import nudge, tensors_in, write_recipe

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

WITH_DENSE_LINEARS = "extends: nvfp4-rl\nrules: [{layers: 0-1, precision: nvfp4}]"


@dataclass
class Served:
    """A server that was started on the export of `a`, and its logprobs then."""

    a: Path
    b: Path
    recipe: Path
    server: SGLangServer
    cold_start: list[float]

    def sync(self, weights, version=0, **options):
        engine = SGLangEngine(self.server.url, timeout=30, **options)
        self.chunks, plan = load(weights, recipe=self.recipe)
        return WeightSync(self.chunks, plan, [engine], weights, version=version, **SMALL), engine


@pytest.fixture(scope="module", autouse=True)
def key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, KEY)
        yield


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (a, b), recipe = two_sets_of_weights(folder, "qwen2_moe"), write_recipe(folder, WITH_DENSE_LINEARS)
    server = start(a, recipe=recipe, plugin=True)
    served = Served(a, b, recipe, server, [])
    try:
        served.cold_start, _ = server.wait().logprobs(TOKENS)
        yield served
    finally:
        served.server.stop()  # a test replaces it


@torch.no_grad()
def trainer_s_logprobs(chunks):
    logits = chunks[0](torch.tensor([TOKENS[:-1]]), None, None)[0, :, :259].float()
    return logits.log_softmax(-1).gather(1, torch.tensor(TOKENS[1:])[:, None])[:, 0].tolist()


def test_the_server_computes_the_recipe_and_not_bf16(served):
    with layout():
        gaps = [
            gap(served.cold_start, trainer_s_logprobs(load(served.a, recipe=recipe)[0]))
            for recipe in (served.recipe, "nvfp4-rl", "bf16")
        ]
    print(gaps)
    assert gaps[0] < min(gaps[1:])


def test_evaluate_samples_from_a_server_only_if_it_holds_those_weights(served, tmp_path, capsys):
    (tmp_path / "p.jsonl").write_text('{"prompt": "1 + 1?", "label": 2}')
    settings = ["engine.kind=sglang", f"engine.urls=[{served.server.url}]", "byte_tokens=true"]
    settings += ["reward=exact", "rollout.max_new_tokens=3"]
    words = [
        f"--prompts={tmp_path / 'p.jsonl'}",
        f"--recipe={served.recipe}",
        *(f"--set={s}" for s in settings),
    ]
    before = served.server.logprobs(TOKENS)
    for weights, code in ((served.a, 0), (served.a.with_suffix(".export"), 0), (served.b, 2)):
        with pytest.raises(SystemExit, match=f"^{code}$"):
            main(["evaluate", str(weights), *words])
    said = capsys.readouterr()
    assert said.out.count("0.000") == 2 and "holds other weights" in said.err
    assert served.server.logprobs(TOKENS) == before


@pytest.mark.parametrize(("transport", "sizes"), [("auto", {"expert": 2}), ("disk", {"pipeline": 2})])
def test_a_sync_from_two_ranks_can_be_undone(served, tmp_path, transport, sizes):
    options = {"transport": transport, "folder": tmp_path}
    for version, weights in enumerate((served.b, served.a)):
        given = weights, [served.server.url], sizes, options, version, served.recipe
        results = run_on_ranks(2, with_key, sync_from_ranks, *given)
        assert results[0].checks == ("digest",) and all(results[0].bytes_by_rank)
        logprobs, answered = served.server.logprobs(TOKENS)
        assert (logprobs == served.cold_start, answered) == (weights == served.a, str(version + 1))


def test_a_flipped_bit_fails_the_next_digest_and_is_repaired(served, caplog):
    name = "model.layers.2.mlp.experts.1.down_proj.weight"
    codes = tensors_in(served.a.with_suffix(".export"))[name].numpy().tobytes()
    with layout(), served.sync(served.a)[0] as sync:
        sync.update()
        assert sync.update().bytes_sent == 0
        assert served.server.flip_a_bit(codes)
        assert sync.update().in_full == (True,)
    assert "1 of" in caplog.text and "layers.2.mlp.experts.{expert}.down_proj.weight" in caplog.text
    assert served.server.logprobs(TOKENS)[0] == served.cold_start


def head_left_out(_, filled):
    return [
        entry._replace(name=entry.name.replace("lm_head.weight", "model.embed_tokens.weight"))
        for entry in filled.bucket.entries
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (head_misnamed, "has no tensor head.weight"),
        (scales_typed_as_bytes, "weight_scale came as uint8"),
        (head_left_out, "lm_head.weight is missing"),
    ],
)
def test_sglang_s_own_routes_refuse_what_it_would_otherwise_skip(served, monkeypatch, fault, message):
    with layout(), served.sync(served.a, check="none")[0] as sync:
        with monkeypatch.context() as patch, pytest.raises(RunError, match=message):
            patch.setattr(Transport, "_entries", fault)
            sync.update()
        sync.update()
    assert served.server.logprobs(TOKENS)[0] == served.cold_start


def test_another_recipe_is_refused_before_the_pause(served):
    with layout(), pytest.raises(InputError, match=r"computes .* of layer 0 with .* the trainer with BF16"):
        WeightSync(*load(served.a), [SGLangEngine(served.server.url)], served.a)
    served.server.logprobs(TOKENS)


@pytest.mark.parametrize(("ranks", "ahead"), [(1, 0), (2, 1)])
def test_train_takes_rl_steps_and_sends_differences(served, tmp_path, ranks, ahead):
    settings = [f"model={served.a}", f"recipe={served.recipe}", "steps=4", f"parallel.expert={ranks}"]
    settings += ["engine.kind=sglang", f"engine.urls=[{served.server.url}]", "optimizer.lr=1e-6"]
    settings += [f"asynchronous.max_staleness={ahead}", f"engine.colocate={not ahead}"]
    metrics = run_on_ranks(ranks, with_key, train, tmp_path, *settings)[0]
    synced = [line for line in metrics if line["sync_check"]]
    print(metrics)
    assert len(synced) >= 3 and {line["sync_check"] for line in synced} == {"digest"}
    assert 0 < synced[-1]["sync_bytes"] < synced[0]["sync_bytes"] / 4
    assert max(line["staleness"] for line in metrics) == ahead and all(line["grad_norm"] for line in metrics)


def test_a_request_can_go_on_through_an_update(served):
    sampling = {"max_new_tokens": 150, "ignore_eos": True}
    body = {"input_ids": TOKENS, "sampling_params": sampling, "stream": True}
    with layout(), served.sync(served.a)[0] as sync:
        sync.update()
        for keep in (True, False):
            with httpx.stream(
                "POST", f"{served.server.url}/generate", json=body, timeout=120, trust_env=False
            ) as stream:
                lines = (line for line in stream.iter_lines() if line.startswith("data: {"))
                next(lines)
                version = sync.update(keep_requests=keep).version
                answer = json.loads([*lines][-1].removeprefix("data: "))["meta_info"]
            assert answer["finish_reason"]["type"] == ("length" if keep else "abort")
            assert not keep or (answer["completion_tokens"], answer["weight_version"]) == (150, str(version))


def test_another_rotary_base_is_refused_although_the_bytes_are_equal(served):
    config = read_model_config(served.a) | {"rope_parameters": {"rope_type": "default", "rope_theta": 123}}
    with layout(), pytest.raises(InputError, match=r"another function.*rope_theta"):
        WeightSync(*load(served.a, recipe=served.recipe), [SGLangEngine(served.server.url)], config)


def test_a_response_ends_only_at_the_run_s_stop_tokens_or_limit(served, monkeypatch):
    with layout(), served.sync(served.a)[0] as sync:
        sync.update()
    sampler = SGLangSampler([served.server.url], 120, describe_model(served.a))
    settings = SamplingParams(
        max_new_tokens=6, temperature=0.7, batch_size=8, stop_tokens=frozenset(), return_routes=False
    )
    post = sampler._servers[0].post

    def with_stop_tokens_of_its_own(route, body):
        own = {"stop_token_ids": list(range(128))}
        return post(route, body | {"sampling_params": body["sampling_params"] | own})

    monkeypatch.setattr(sampler._servers[0], "post", with_stop_tokens_of_its_own)
    samples = sampler.generate([Request(TOKENS, 0)] * 4, settings)
    assert [(one.prompt, len(one.response), len(one.logprobs)) for one in samples] == [(TOKENS, 6, 6)] * 4
    with pytest.raises(InputError, match=r"takes \d+ tokens a request"):
        sampler.require_room(100, 4000)


def test_after_any_mishap_the_server_serves_one_version_or_stays_paused(served, tmp_path):
    chance, earlier, failures = random.Random(1), [], 0
    with layout():
        sync, engine = served.sync(served.a, transport="disk", folder=tmp_path)
        parameters = list(served.chunks[0].parameters())
        original = [parameter.detach().clone() for parameter in parameters]
        sync.update()
        for step, kind in enumerate([*chance.sample(MISHAPS, len(MISHAPS)) * 2, "restart"]):
            before = served.server.logprobs(TOKENS)
            nudge(served.chunks, chance.choice([0.01, 0.5]), step)
            with pytest.MonkeyPatch.context() as patch, suppress(RunError):
                strike(patch, engine, served, Mishap(kind, chance, earlier))
                failures += 1
                sync.update()
                failures -= 1
            try:
                after = served.server.logprobs(TOKENS, timeout=2)
            except httpx.ReadTimeout:
                after = None
            if kind == "sender killed":
                sync.close()
                engine = SGLangEngine(served.server.url, timeout=30, transport="disk", folder=tmp_path)
                plan = sync._manifest.plan
                sync = WeightSync(served.chunks, plan, [engine], served.a, version=sync.version, **SMALL)
            version = sync.update().version
            healed = served.server.logprobs(TOKENS)
            assert healed[1] == str(version) and healed[0] != before[0]
            assert after in (None, before, (healed[0], str(version - 1)), (served.cold_start, "default"))
        for parameter, values in zip(parameters, original, strict=True):
            parameter.data.copy_(values)
        assert sync.update().in_full == (False,)
        sync.close()
    assert failures >= 5 and served.server.logprobs(TOKENS)[0] == served.cold_start


def strike(patch, engine, served, mishap):
    """A killed sender neither pauses the server nor says goodbye."""
    post = engine._server.post

    def send(route, body=None, timeout=None):
        if mishap.struck and mishap.kind == "sender killed":
            raise RunError("The sender is dead.")
        if route != "weights_checker":
            return post(route, body, timeout)
        request = json.loads(body["names"][0])
        if mishap.kind == "restart" and request["action"] == "commit" and not mishap.struck:
            mishap.struck = True
            served.server.stop()
            served.server = start(served.a, port=served.server.port, recipe=served.recipe, plugin=True)
            served.server.wait()
        if mishap.kind == "restart":
            return post(route, body, timeout)
        return mishap(request, lambda request: post(route, body | {"names": [json.dumps(request)]}, timeout))

    patch.setattr(engine._server, "post", send)


def test_each_of_two_ranks_takes_its_own_experts(tmp_path):
    a, b = two_sets_of_weights(tmp_path, "qwen3_moe")
    with start(a, "--tp-size", "2", plugin=True, bitwise=False, engine_gpus=2) as server, layout():
        cold_start, _ = server.wait().logprobs(TOKENS)
        (chunks, plan), other = load(a), load(b)[0]
        assert gap(cold_start, trainer_s_logprobs(chunks)) < 0.15
        with WeightSync(chunks, plan, [SGLangEngine(server.url)], a, **SMALL) as sync:
            for expected in (True, False, True):
                assert sync.update().checks == ("digest",)
                assert (server.logprobs(TOKENS)[0] == cold_start) == expected
                for ours, theirs in zip(chunks[0].parameters(), other[0].parameters(), strict=True):
                    kept = ours.detach().clone()
                    ours.data.copy_(theirs)
                    theirs.data.copy_(kept)


def test_experts_that_would_be_split_are_refused_at_the_start(tmp_path):
    a, _ = two_sets_of_weights(tmp_path, "qwen3_moe")
    with (
        start(a, "--tp-size", "2", "--ep-size", "1", plugin=True) as server,
        pytest.raises(RuntimeError, match="did not start"),
    ):
        server.wait()
    assert "Set --ep-size to the value of --tp-size" in server.log.read_text(errors="replace")


AS_ANOTHER_RELEASE = """
import importlib.util, logging, sys
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins

logging.basicConfig()
ModelRunner.check_weights = lambda self, verb: None
load_plugins()
assert "megatron_nvfp4" not in QUANTIZATION_METHODS
assert "megatron_nvfp4.serving.sglang" in sys.modules and not importlib.util.find_spec("megatron")
"""


def test_a_release_whose_hooks_differ_is_refused_by_name(tmp_path):
    command = [sglang_python(), "-P", "-c", AS_ANOTHER_RELEASE]
    done = subprocess.run(command, env=environment(tmp_path / "store"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "not available in SGLang 1.0.1" in done.stderr and "ModelRunner.check_weights" in done.stderr


@pytest.mark.slow
def test_pretrained_granite_takes_rl_steps(tmp_path):
    (weights := tmp_path / "granite").symlink_to(model_folder("ibm-granite/granite-3.1-1b-a400m-instruct"))
    with start(weights, plugin=True, bitwise=True) as server:
        command = ["train", "granite-cpu", "--out", tmp_path / "run", "--set", "engine.kind=sglang"]
        command += ["--set", f"engine.urls=[{server.wait().url}]", "--set", "bitwise=true"]
        subprocess.run([sys.executable, "-m", "megatron_nvfp4", *command], check=True)
    metrics = metrics_in(tmp_path / "run")
    print(metrics)
    assert [(line["sync_check"], line["logprob_gap"], line["kl"]) for line in metrics] == [
        ("digest", 0, 0)
    ] * 2
    assert 0 < metrics[1]["sync_bytes"] < metrics[0]["sync_bytes"] / 10 and metrics[0]["grad_norm"]
