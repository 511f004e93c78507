"""The loop on one rank."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.learner import grpo
from megatron_nvfp4.sampler.drawing import draw
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sampler.types import Request
from megatron_nvfp4.trainer.ranks import megatron_ranks
from tests.support.models import FAMILIES, save_hugging_face_model
from tests.support.probes import EVERYTHING
from tests.support.runs import metrics_in, prepare, train

FAST = ("optimizer.lr=2e-2", "checkpoints.save=false")


@pytest.fixture
def started(tmp_path):
    run = prepare(tmp_path, *FAST)
    with megatron_ranks(run.config.parallel, 0):
        started = loop.Loop(run)
        with started.sync:
            yield started


def parameters(started):
    return [parameter.detach().clone() for parameter in started.trainer.chunks[0].parameters()]


def test_a_run_leaves_its_metrics_settings_and_plot(tmp_path):
    first, second = train(tmp_path)
    assert {"step", "reward", "grad_norm", "logprob_gap", "kl", "sync_bytes", "weight_version"} <= set(first)
    assert [(line["step"], line["weight_version"]) for line in (first, second)] == [(1, 1), (2, 2)]
    assert first["grad_norm"] > 0
    assert (tmp_path / "metrics.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="already holds a run"):
        train(tmp_path)
    assert metrics_in(tmp_path) == [first, second]


def assert_sampler_follows_trainer(metrics):
    assert max(line["logprob_gap"] for line in metrics) < 0.05


def test_the_sampler_follows_the_trainer(tmp_path):
    assert_sampler_follows_trainer(train(tmp_path, *FAST, "steps=3"))


def test_that_check_fails_when_the_sync_is_skipped(tmp_path, monkeypatch):
    load, seen = BuiltInSampler.load, set()

    def only_once(self, weight, value):
        if weight not in seen:
            seen.add(weight)
            load(self, weight, value)

    monkeypatch.setattr(BuiltInSampler, "load", only_once)
    metrics = train(tmp_path, *FAST, "steps=3")
    assert_sampler_follows_trainer(metrics[:1])
    with pytest.raises(AssertionError):
        assert_sampler_follows_trainer(metrics)


def test_the_sampler_shares_no_memory_with_the_trainer_and_starts_empty(started):
    with pytest.raises(RunError, match="no complete set of weights"):
        started.sampler.generate([Request([49], 0)], started.run.config.rollout.sampling(frozenset()))
    started.step()
    theirs = {parameter.data_ptr() for parameter in started.sampler.weights.model.parameters()}
    assert not theirs & {parameter.data_ptr() for parameter in started.trainer.chunks[0].parameters()}


def test_the_sampler_s_experts_are_the_trainer_s_bit_for_bit(started):
    started.step()
    started.sync.update()
    trained, served = (
        started.trainer.chunks[0].module.decoder.layers,
        started.sampler.weights.model.model.layers,
    )
    x = torch.randn(12, 64, device=trained[0].mlp.router.weight.device).bfloat16()
    probs, chosen = torch.rand_like(x[:, 0]), torch.arange(12, device=x.device) // 3
    for ours, theirs in zip(trained, served, strict=True):
        expected, _ = ours.mlp.experts(x, torch.tensor([3, 3, 3, 3]), probs)
        assert torch.equal(theirs.mlp.experts(x, chosen[:, None], probs[:, None]), expected)


def test_a_sample_does_not_depend_on_its_batch(started):
    started.sync.update()
    requests = [Request([49] * length, seed) for seed, length in enumerate([1, 7, 3, 7])]
    settings = started.run.config.rollout.sampling(frozenset(range(60)))
    together = started.sampler.generate(requests, settings)
    assert len({len(sample.response) for sample in together}) > 1
    for request, sample in zip(requests, together, strict=True):
        [alone] = started.sampler.generate([request], settings)
        assert alone.response[0] == sample.response[0]
        assert alone.logprobs[0] == pytest.approx(sample.logprobs[0], abs=0.02)
        assert not settings.stop_tokens & set(sample.response[:-1])


def test_tokens_are_drawn_with_the_probability_that_is_reported():
    logits = torch.tensor([2.0, -1e9, 0.0, 1.0]).expand(10_000, -1)
    tokens, logprobs = draw(logits, torch.arange(10_000, dtype=torch.float64) / 10_000, 0.5)
    expected = (logits[0] / 0.5).softmax(-1)
    torch.testing.assert_close(tokens.bincount() / 10_000, expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(logprobs.exp(), expected[tokens])


def test_temperature_is_alike_on_both_sides(tmp_path):
    [line] = train(tmp_path, *FAST, "steps=1", "recipe=bf16", "rollout.temperature=0.25")
    assert line["logprob_gap"] < 0.03  # were it left out on one side: about 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long
def test_each_family_with_every_kind_of_linear_quantized(tmp_path, family):
    (tmp_path / "recipe.yaml").write_text(EVERYTHING.replace("per_tensor", "bf16").replace("0-1", "1"))
    model = save_hugging_face_model(tmp_path / "model", family)
    [line] = train(tmp_path / "run", *FAST, "steps=1", f"model={model}", f"recipe={tmp_path / 'recipe.yaml'}")
    assert line["grad_norm"] > 0
    assert line["logprob_gap"] < 0.1


def test_a_prompts_file_with_a_maths_reward(tmp_path, caplog):
    lines = [
        {"prompt": "1 + 1?", "label": 2},
        {"prompt": [{"role": "user", "content": "And 2 + 20?"}], "label": "22"},
    ]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    [line] = train(tmp_path / "run", *FAST, "steps=1", f"prompts={tmp_path / 'prompts.jsonl'}", "reward=math")
    assert (line["reward"], line["grad_norm"]) == (0, 0)
    assert line["logprob_gap"] < 0.05
    assert "nothing to learn from" in caplog.text


def test_microbatches_add_up_to_the_same_gradient(tmp_path):
    [whole], [parts] = (
        train(tmp_path / str(size), *FAST, "steps=1", f"optimizer.micro_batch_size={size}")
        for size in (16, 3)
    )
    assert parts["grad_norm"] == pytest.approx(whole["grad_norm"], rel=0.01)


def test_later_updates_of_a_step_are_measured_against_the_policy_before_it(tmp_path, monkeypatch):
    moves, original = [], grpo.token_losses

    def spy(logprobs, before, **others):
        moves.append((logprobs - before).abs().mean().item())
        return original(logprobs, before=before, **others)

    monkeypatch.setattr(grpo, "token_losses", spy)
    assert_sampler_follows_trainer(train(tmp_path, *FAST, "steps=1", "optimizer.updates_per_step=2"))
    assert moves[0] == 0
    assert moves[1] > 0.1


@pytest.mark.long
def test_the_kl_penalty_acts_once_the_policy_has_left_its_start(tmp_path):
    free, held = (
        train(tmp_path / size, *FAST, f"objective.kl_coefficient={size}") for size in ("1e-9", "100")
    )
    assert held[0] == free[0]
    assert held[0]["kl_from_start"] == 0
    assert held[1]["kl_from_start"] > 0.1
    assert held[1]["grad_norm"] > 10 * free[1]["grad_norm"]


def test_only_the_trainable_layers_move(tmp_path):
    run = prepare(tmp_path, *FAST, "optimizer.trainable_layers=2", "optimizer.name=sgd", "optimizer.lr=10")
    with megatron_ranks(run.config.parallel, 0):
        started = loop.Loop(run)
        before = parameters(started)
        with started.sync:
            started.step()
        named = zip(started.trainer.chunks[0].module.named_parameters(), before, strict=True)
        assert {name[:16] for (name, now), then in named if not torch.equal(now, then)} == {
            "decoder.layers.2"
        }


@pytest.mark.parametrize("fault", ["loss", "gradient", "activation"])
def test_a_non_finite_step_changes_nothing(started, monkeypatch, fault):
    started.step()
    before, layer = parameters(started), started.trainer.chunks[0].module.decoder.layers[1]
    original = grpo.token_losses
    with monkeypatch.context() as patched:
        if fault == "loss":  # with a finite gradient
            patched.setattr(
                grpo, "token_losses", lambda *args, **kwargs: original(*args, **kwargs) + torch.inf
            )
        elif fault == "gradient":
            hook = layer.mlp.experts.linear_fc1.weight0.register_hook(lambda grad: grad * torch.nan)
        else:
            hook = layer.mlp.experts.linear_fc1.register_forward_pre_hook(
                lambda _, args: (
                    args[0].index_fill(1, torch.tensor(0, device=args[0].device), torch.nan),
                    args[1],
                )
            )
        metrics = started.step()
    assert (metrics["grad_norm"], metrics["skipped_updates"]) == (None, 1)
    assert all(map(torch.equal, parameters(started), before))
    if fault != "loss":
        hook.remove()
    healed = started.step()
    assert healed["grad_norm"] > 0
    assert_sampler_follows_trainer([healed])


def test_skipped_updates_are_announced_and_end_the_run_if_they_persist(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(grpo, "token_losses", lambda logprobs, **_: logprobs * torch.nan)
    with pytest.raises(RunError, match="not finite for 2 steps in a row"):
        train(tmp_path, "steps=5", "optimizer.max_skipped_steps=2")
    assert "Step 1: the loss or gradient is not finite, so the update was skipped." in caplog.text
    assert [line["grad_norm"] for line in metrics_in(tmp_path)] == [None, None]
