"""Export, sync and `train` against real SGLang servers on the CPU."""

import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.engines.sglang.transport import Transport
from megatron_nvfp4.files.hub import model_folder
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.sync import SGLangEngine, WeightSync
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.sglang import ROUTES_FLAG
from tests.interop.served import (
    RECIPE,
    SMALL,
    TOKENS,
    assert_paused,
    gap,
    head_misnamed,
    load,
    scales_typed_as_bytes,
    start,
    sync_from_ranks,
    two_sets_of_weights,
    with_key,
)
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.manual import example
from tests.support.models import layout, megatron_model
from tests.support.ranks import RankFailure, run_on_ranks
from tests.support.runs import train

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]


@dataclass
class Policy:
    """Weights, and a server that was started on their export."""

    weights: Path
    server: SGLangServer
    cold_start: list[float] | None = None


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(KEY_VARIABLE, KEY)
        both = two_sets_of_weights(tmp_path_factory.mktemp("sglang"), "qwen2_moe")
        a, b = (
            Policy(weights, stack.enter_context(start(weights, *flags)))
            for weights, flags in zip(both, ([ROUTES_FLAG], []), strict=True)
        )
        stack.callback(lambda: b.server.stop())  # a test replaces it
        for policy in (a, b):
            policy.cold_start, _ = policy.server.wait().logprobs(TOKENS)
        yield a, b


@pytest.fixture
def model_b(policies):
    with layout():
        yield load(policies[1].weights)


@pytest.mark.parametrize(
    ("transport", "sizes"),
    [("broadcast", {"expert": 2}), ("tensors", {"tensor": 2, "expert_tensor": 2}), ("disk", {"pipeline": 2})],
)
def test_a_sync_from_two_ranks_equals_a_cold_start_and_can_be_undone(policies, tmp_path, transport, sizes):
    a, b = policies
    assert gap(a.cold_start, b.cold_start) > 0.5
    urls, options = [a.server.url, b.server.url], {"transport": transport, "folder": tmp_path}
    for version, policy in enumerate((a, b, a), 1):
        results = run_on_ranks(
            2, with_key, sync_from_ranks, policy.weights, urls, sizes, options, version - 1
        )
        assert [result.checks for result in results] == [("checksum", "checksum")] * 2
        for server in (a.server, b.server):
            assert server.logprobs(TOKENS) == (policy.cold_start, str(version))


@pytest.mark.parametrize(
    ("check", "fault"),
    [("checksum", head_misnamed), ("checksum", scales_typed_as_bytes), ("probe", head_misnamed)],
)
def test_an_update_that_sglang_accepts_but_misreads_is_caught(policies, model_b, monkeypatch, check, fault):
    a, b = policies
    with WeightSync(*load(a.weights), [SGLangEngine(a.server.url)], a.weights) as sync:
        sync.update()

    engine = SGLangEngine(a.server.url, check=check)
    with WeightSync(*model_b, [engine], b.weights, version=1, **SMALL) as sync:
        with (
            monkeypatch.context() as patch,
            pytest.raises(RunError, match=r"checksums differ|nats from") as caught,
        ):
            patch.setattr(Transport, "_entries", fault)
            sync.update()
        assert_paused(a.server)
        assert httpx.get(f"{a.server.url}/model_info", trust_env=False).json()["weight_version"] == "1"
        result = sync.update()
    print(caught.value, result)
    assert result.checks == (check,) and (result.probe_gap is None) == (check == "checksum")
    assert a.server.logprobs(TOKENS) == (b.cold_start, "2")


def test_a_refused_bucket_does_not_strand_the_broadcast(policies, model_b, monkeypatch):
    a, b = policies
    begin = Transport.begin
    with WeightSync(*model_b, [SGLangEngine(a.server.url, timeout=60)], b.weights, **SMALL) as sync:
        with monkeypatch.context() as patch, pytest.raises(RunError, match=r"HTTP 400.*must run between"):
            patch.setattr(Transport, "begin", lambda self: (begin(self), self.end()))
            started = time.monotonic()
            sync.update()
        assert time.monotonic() - started < 30
        assert_paused(a.server)
        sync.update()
    assert a.server.logprobs(TOKENS) == (b.cold_start, "1")


def test_the_wrong_key_or_recipe_is_refused_before_the_pause(policies, monkeypatch):
    a, _ = policies
    config = read_model_config(a.weights)
    with layout():
        for changes, recipe, message in [
            ({}, "nvfp4-baseline", r"holds model\.layers\.3\.mlp\.experts\.w13_weight in bf16, .* in nvfp4"),
            ({}, "mxfp8", "in nvfp4, and the plan has it in mxfp8"),
            ({"num_hidden_layers": 5, "layer_types": None}, RECIPE, r"layers\.4"),
        ]:
            other, engines = config | changes, [SGLangEngine(a.server.url)]
            with pytest.raises(InputError, match=message):
                WeightSync(megatron_model(other), plan_model(recipe, other), engines, other)
        monkeypatch.setenv(KEY_VARIABLE, "not-the-key")
        with pytest.raises(InputError, match=rf"HTTP 40[13].*{KEY_VARIABLE}") as refusal:
            WeightSync(*load(a.weights), [SGLangEngine(a.server.url)], config)
    assert "not-the-key" not in str(refusal.value)
    a.server.logprobs(TOKENS)


@pytest.mark.parametrize(("ranks", "transport"), [(1, "disk"), (2, "broadcast")])
def test_train_takes_rl_steps(policies, tmp_path, ranks, transport):
    a, b = policies
    settings = [
        *(f"model={a.weights}", f"parallel.expert={ranks}", "steps=3", "optimizer.lr=1e-2"),
        *(
            "engine.kind=sglang",
            f"engine.urls=[{a.server.url}, {b.server.url}]",
            f"engine.transport={transport}",
        ),
        "rollout.temperature=0.7",
    ]
    metrics = run_on_ranks(ranks, with_key, train, tmp_path, *settings)[0]
    print(metrics)
    assert [line["weight_version"] for line in metrics] == [1, 2, 3]
    # The rate is so high that a server with the step before's weights would be 0.5 away.
    assert all(line["logprob_gap"] < 0.15 and line["grad_norm"] > 0 for line in metrics)
    assert len(list(tmp_path.glob("engine_weights/*"))) == 2 * (transport == "disk")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_train_samples_ahead_and_replays_the_server_s_routing(policies, tmp_path):
    a, b = policies
    settings = [f"model={a.weights}", "steps=4", "optimizer.lr=1e-2", "engine.kind=sglang"]
    settings += [
        "asynchronous.max_staleness=2",
        "asynchronous.sync_interval=2",
        "rollout.replay_routing=true",
    ]
    metrics = run_on_ranks(2, with_key, train, tmp_path / "a", *settings, f"engine.urls=[{a.server.url}]")[0]
    print(metrics)
    assert [(line["weight_version"], line["staleness"]) for line in metrics] == [
        (1, 0),
        (1, 1),
        (1, 2),
        (2, 1),
    ]
    assert all(line["quantization_gap"] < 0.15 for line in metrics)
    assert all(line["staleness_gap"] > 0.3 for line in metrics[1:])
    with pytest.raises(RankFailure, match=ROUTES_FLAG):
        run_on_ranks(1, with_key, train, tmp_path / "b", *settings, f"engine.urls=[{b.server.url}]")


def test_the_manual_s_own_loop(policies, tmp_path, monkeypatch):
    a = policies[0]
    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    Path("Qwen/Qwen3-30B-A3B").symlink_to(a.weights)
    with layout():
        chunks = megatron_model(read_model_config(a.weights), None, a.weights)
        names = {"chunks": chunks, "urls": [a.server.url], "steps": 2}
        exec(example("sync-and-export", "WeightSync("), names)
    assert a.server.logprobs(TOKENS) == (a.cold_start, "2")


def test_a_hung_server_and_a_killed_one_are_errors_that_a_retry_heals(policies, model_b, monkeypatch):
    a, b = policies
    entries, engines = Transport._entries, [SGLangEngine(policy.server.url, timeout=8) for policy in policies]

    def fail_with(number):
        def strike_midway(transport, filled):
            if transport is engines[1]._transport and filled.bucket.blocks[0].weight.layer == 2:
                b.server.signal(number)
            return entries(transport, filled)

        with monkeypatch.context() as patch, pytest.raises(RunError, match=f"SGLang at {b.server.url}"):
            patch.setattr(Transport, "_entries", strike_midway)
            started = time.monotonic()
            sync.update()
        assert time.monotonic() - started < 40
        assert_paused(a.server)

    with WeightSync(*model_b, engines, b.weights, **SMALL) as sync:
        fail_with(signal.SIGSTOP)
        b.server.signal(signal.SIGCONT)
        assert_paused(b.server)
        sync.update()
        assert b.server.logprobs(TOKENS) == (b.cold_start, "1")

        fail_with(signal.SIGKILL)
        b.server.stop()
        b.server = start(a.weights, port=b.server.port)
        b.server.wait()
        sync.update()
    assert a.server.logprobs(TOKENS) == b.server.logprobs(TOKENS) == (b.cold_start, "2")


@pytest.mark.parametrize(("family", "ranks"), [("granitemoe", 1), ("qwen3_moe", 2)])
def test_other_families_and_a_server_of_two_ranks(tmp_path, monkeypatch, family, ranks):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    a, b = two_sets_of_weights(tmp_path, family)
    recipe = "nvfp4-rl-no-bf16-tail"  # SGLang's BF16 experts have no expert parallelism on a CPU
    with start(a, "--tp-size", str(ranks), "--ep-size", str(ranks), recipe=recipe) as server, layout():
        cold_start, _ = server.wait().logprobs(TOKENS)
        for weights, transport in ((b, "broadcast"), (a, "tensors")):
            engine = SGLangEngine(server.url, transport=transport)
            with WeightSync(*load(weights, recipe=recipe), [engine], weights, **SMALL) as sync:
                result = sync.update()
            print(result)
            assert result.checks == ("checksum" if ranks == 1 else "probe",)
            assert (server.logprobs(TOKENS)[0] == cold_start) == (weights == a)


def test_logprobs_of_another_temperature_are_refused(policies, monkeypatch):
    sampler = SGLangSampler([policies[0].server.url], 120, describe_model(policies[0].weights))
    [server] = sampler._servers
    post = server.post

    def as_with_original_logprobs(route, body):
        return post(route, body | {"sampling_params": body["sampling_params"] | {"temperature": 1.0}})

    sampler._require_logprobs_at_temperature(server, TOKENS)
    monkeypatch.setattr(server, "post", as_with_original_logprobs)
    with pytest.raises(RunError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
        sampler._require_logprobs_at_temperature(server, TOKENS)


@pytest.mark.slow
def test_the_probe_on_granite_passes_sound_updates_and_catches_stale_experts(tmp_path, monkeypatch):
    """Each step moves every weight by a random share of its matrix's typical size."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    (weights := tmp_path / "granite").symlink_to(model_folder("ibm-granite/granite-3.1-1b-a400m-instruct"))
    entries = Transport._entries

    def without_experts(transport, filled):
        return [
            entry._replace(name=entry.name.replace(".experts.", ".skipped."))
            for entry in entries(transport, filled)
        ]

    with start(weights) as server, layout():
        (chunks, plan), engine = load(weights), SGLangEngine(server.url, check="probe")

        def move(share, part=""):
            for name, weight in chunks[0].named_parameters():
                if part in name and weight.ndim == 2:
                    weight.data += torch.randn_like(weight) * share * weight.float().std().item()

        with WeightSync(chunks, plan, [engine], weights) as sync:
            for share in (0, 0.01, 0.01, 0.02):
                move(share)
                print(f"a sound update after a step of {share}: {sync.update().probe_gap:.3f} nats")
            monkeypatch.setattr(Transport, "_entries", without_experts)
            with pytest.raises(RunError, match="nats from") as caught:
                for steps in range(1, 10):
                    move(0.1, ".experts.")
                    print(f"experts {steps} steps of 0.1 stale: {sync.update().probe_gap:.3f} nats")
            print(caught.value)
            monkeypatch.undo()
            monkeypatch.setenv(KEY_VARIABLE, KEY)
            print(f"healed: {sync.update().probe_gap:.3f} nats")
