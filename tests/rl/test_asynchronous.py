"""Sampling ahead of training, replayed routing, and the copies of the metrics."""

import json
import threading
import time
from unittest.mock import patch

import pytest
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.learner import grpo
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.sampler.engine import BuiltInSampler
from tests.support.models import config_of
from tests.support.ranks import run_on_ranks
from tests.support.runs import prepare, train

FAST = ("optimizer.lr=5e-3", "checkpoints.save=false")


def stale(bound, interval=1):
    return f"asynchronous.max_staleness={bound}", f"asynchronous.sync_interval={interval}"


def column(metrics, name):
    return [line[name] for line in metrics]


@pytest.mark.parametrize(
    ("bound", "interval", "staleness", "versions"),
    [
        (1, 1, [0, 1, 1, 1, 1], [1, 1, 2, 3, 4]),
        (1, 2, [0, 1, 0, 1, 0], [1, 1, 2, 2, 3]),
        (3, 2, [0, 1, 2, 3, 2, 3, 2], [1, 1, 1, 1, 2, 2, 3]),
    ],
)
@pytest.mark.long
def test_staleness_is_bounded_and_told_from_quantization(tmp_path, bound, interval, staleness, versions):
    # Steps this large keep every stale gap far above its bound, however the CPU rounds.
    # On shorter responses, the two sides' attention can round alike and leave no gap at all.
    settings = "optimizer.lr=2e-2", "rollout.max_new_tokens=16", f"steps={len(versions)}"
    metrics = train(tmp_path, *FAST, *stale(bound, interval), *settings)
    assert (column(metrics, "staleness"), column(metrics, "weight_version")) == (staleness, versions)
    assert [bool(sent) for sent in column(metrics, "sync_bytes")] == [
        step % interval == 0 for step in range(len(versions))
    ]
    for line in metrics:
        assert 0 < line["quantization_gap"] < 0.04
        if line["staleness"]:
            assert line["staleness_gap"] > 0.1
            assert line["logprob_gap"] == pytest.approx(line["staleness_gap"], abs=line["quantization_gap"])
        else:
            assert (line["staleness_gap"], line["logprob_gap"]) == (0, line["quantization_gap"])


@pytest.mark.long
def test_measuring_the_parts_changes_no_update(tmp_path):
    settings = (*FAST, *stale(1), "steps=3")
    measured = train(tmp_path / "on", *settings)
    unmeasured = train(tmp_path / "off", *settings, "asynchronous.separate_mismatch=false")
    assert column(measured, "grad_norm") == column(unmeasured, "grad_norm")
    assert column(unmeasured, "staleness_gap") == [0, None, None]
    assert column(measured, "capped_share")[0] == 0 < column(measured, "capped_share")[2]


def test_the_next_batch_is_drawn_during_an_update(tmp_path, monkeypatch):
    meeting, calls = threading.Barrier(2, timeout=60), []
    generate, learn = BuiltInSampler.generate, grpo.learn

    def meeting_on_call(number, function):
        def wrapped(*args):
            calls.append(function)
            if calls.count(function) == number:
                meeting.wait()
            return function(*args)

        return wrapped

    monkeypatch.setattr(BuiltInSampler, "generate", meeting_on_call(2, generate))
    monkeypatch.setattr(grpo, "learn", meeting_on_call(1, learn))
    assert len(train(tmp_path, *FAST, *stale(1))) == 2


@pytest.mark.parametrize("side", ["sampler", "trainer"])
def test_a_failure_on_either_side_ends_both(tmp_path, monkeypatch, side):
    def fail(*_):
        raise RunError("broken")

    monkeypatch.setattr(*((BuiltInSampler, "generate") if side == "sampler" else (grpo, "learn")), fail)
    with pytest.raises(RunError, match="broken"):
        train(tmp_path, *FAST, *stale(50), "steps=50")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sampler")]


def train_with_a_faulty_second_rank(out, *settings):
    generate, calls = BuiltInSampler.generate, []

    def slow_then_broken(*args):
        calls.append(args)
        if dist.get_rank() == 1:
            if len(calls) > 1:
                raise RunError("the second rank's server is gone")
            time.sleep(1)
        return generate(*args)

    with patch.object(BuiltInSampler, "generate", slow_then_broken), pytest.raises(RunError, match="is gone"):
        train(out, *settings)


@pytest.mark.parametrize("bound", [0, 1])
@pytest.mark.long
def test_one_rank_s_slowness_and_failure_are_those_of_all(tmp_path, bound):
    run_on_ranks(2, train_with_a_faulty_second_rank, tmp_path, *FAST, *stale(bound))
    [line] = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert line["sample_seconds"] >= 1


@pytest.mark.long
def test_a_resumed_run_draws_again_what_was_in_flight(tmp_path, monkeypatch):
    prompts, learn = [], grpo.learn

    def spy(trainer, reference, training_batch, *settings):
        prompts.append(training_batch.rollouts.outcomes[0].sample.prompt)
        return learn(trainer, reference, training_batch, *settings)

    def stop_in_third_step(self, step=loop.Loop.step):
        if self.progress.steps == 2:
            raise RunError("stopped")
        return step(self)

    settings = (*stale(2), "steps=4", "checkpoints.every=2")
    monkeypatch.setattr(grpo, "learn", spy)
    with monkeypatch.context() as patched, pytest.raises(RunError, match="stopped"):
        patched.setattr(loop.Loop, "step", stop_in_third_step)
        train(tmp_path, *settings)
    metrics = train(tmp_path, *settings, resume=True)
    assert (column(metrics, "staleness"), column(metrics, "weight_version")) == ([0, 1, 0, 1], [1, 1, 3, 3])
    task = prepare(tmp_path / "unused").task
    assert prompts == [task.problem(number).tokens for number in (0, 2, 4, 6)]


def test_an_interval_that_breaks_the_bound_is_refused():
    with pytest.raises(InputError, match=r"--set.*sync_interval.* needs max_staleness=3"):
        load_run_config("tiny", stale(2, 4), recipe="bf16")


def train_with_a_contrary_sampler(out, *settings):
    """The sampler routes each token to the experts that the router likes least, with the router's weights."""
    build = BuiltInSampler.__init__

    def least_liked(router, inputs, outputs):
        logits = outputs[0]
        chosen = logits.topk(router.top_k, largest=False).indices
        return logits, logits.gather(1, chosen).softmax(-1), chosen

    def build_contrary(self, *args):
        build(self, *args)
        for layer in self.weights.model.model.layers:
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.register_forward_hook(least_liked)

    with patch.object(BuiltInSampler, "__init__", build_contrary):
        return train(out, *settings)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """Prompts of unequal lengths, and a dense layer between the routed ones."""
    folder = tmp_path_factory.mktemp("routed")
    config = config_of("qwen3_moe", mlp_only_layers=[1], norm_topk_prob=True, initializer_range=0.1)
    (folder / "config.json").write_text(json.dumps(config))
    lines = [json.dumps({"prompt": prompt, "label": "1"}) for prompt in ("ab", "a longer one")]
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    files = (f"model={folder / 'config.json'}", f"prompts={folder / 'prompts.jsonl'}")
    return (*FAST, *files, "recipe=bf16", "steps=1", "optimizer.micro_batch_size=3")


@pytest.fixture(scope="module")
def replayed(tmp_path_factory, routed):
    out = tmp_path_factory.mktemp("replayed")
    return train_with_a_contrary_sampler(out, *routed, "rollout.replay_routing=true")[0]


def test_the_trainer_follows_the_sampler_s_routing_if_asked(tmp_path, routed, replayed):
    [own] = train_with_a_contrary_sampler(tmp_path, *routed)
    assert replayed["logprob_gap"] < 0.02 < 0.2 < own["logprob_gap"]


def test_the_kl_penalty_s_reference_routes_by_itself(tmp_path, routed):
    settings = (*routed, "rollout.replay_routing=true", "objective.kl_coefficient=0.1")
    assert train_with_a_contrary_sampler(tmp_path, *settings)[0]["kl_from_start"] > 0.02


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.tensor=2", "parallel.expert=2", "recompute=true"],
        [
            "parallel.pipeline=2",
            "parallel.virtual_stages=2",
            "optimizer.micro_batch_size=2",
            "recompute=true",
        ],
    ],
    ids=["tensor", "virtual_stages"],
)
@pytest.mark.long
def test_replay_and_staleness_on_two_ranks(tmp_path, routed, replayed, layout):
    settings = (*routed, *layout, *stale(1), "steps=3", "rollout.replay_routing=true")
    metrics = run_on_ranks(2, train_with_a_contrary_sampler, tmp_path, *settings)[0]
    assert metrics[0]["grad_norm"] == pytest.approx(replayed["grad_norm"], rel=0.02)
    assert column(metrics, "staleness") == [0, 1, 1]
    assert max(column(metrics, "quantization_gap")) < 0.03


@pytest.mark.long
def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    train(tmp_path, "steps=2")
    train(tmp_path, "steps=3", "checkpoints.save=false", resume=True)
    metrics = train(tmp_path, "steps=4", "optimizer.lr=1e-2", resume=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("grad_norm")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(column(metrics, "grad_norm"))


@pytest.mark.long
def test_weights_and_biases_gets_the_metrics_but_not_the_job_s_variables(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        train(tmp_path, *FAST, "tracking.wandb_project=sorting", "job.trainer_env.TOKEN=not-for-others")
    finally:
        wandb.teardown()
    [record] = tmp_path.glob("wandb/offline-run-*/run-*.wandb")
    assert record.stem == f"run-{(tmp_path / 'wandb_id.txt').read_text()}"
    assert record.read_bytes().count(b"quantization_gap") >= 2
    assert b"not-for-others" not in record.read_bytes()
