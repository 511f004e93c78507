"""Chunked logprobs, packing and context parallelism give what whole logits in padded rows give."""

import random
from unittest.mock import patch

import pytest
import torch
from megatron.core import parallel_state

from megatron_nvfp4.rl.learner import policies
from megatron_nvfp4.rl.learner.batching import within_budget
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.trainer.logprobs import measure_probe
from megatron_nvfp4.trainer.ranks import megatron_ranks
from tests.support.models import save_hugging_face_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import prepare, train

TEMPERATURE = 0.7
_draw = random.Random(0)
PAIRS = [
    tuple(_draw.choices(range(131), k=length) for length in lengths)
    for lengths in [(1, 1), (9, 30), (21, 2), (3, 17)]
]


def trainer_of(run):
    chunks = policies.unfilled_policy(run.policy, quiet=True)
    policies.fill_starting_weights(chunks, run.policy, run.starting_weights, Display(shown=False))
    return Trainer(chunks, run.config.optimizer, run.architecture.vocab_size, TEMPERATURE)


def weighted(logprobs):
    return logprobs * torch.linspace(-1, 2, len(logprobs), device=logprobs.device)


def norm_gradients(trainer):
    """Of the parameters that no layout splits."""
    named = trainer.chunks[0].module.named_parameters()
    return torch.cat([parameter.main_grad.flatten() for name, parameter in named if "norm" in name])


def by_passes(trainer, pairs, packed):
    batch = MicroBatch.of(pairs, packed)

    def losses(batch, logprobs):
        batch.per_token["logprobs"] = logprobs.detach()
        return weighted(logprobs)

    with patch("megatron_nvfp4.trainer.head.LOGITS_AT_ONCE", 1000):
        trainer.backward([batch], losses)
    return batch.per_token["logprobs"], batch.per_token["entropy"]


def assert_near(found, expected, share):
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize(("family", "packed"), [("granitemoe", False), ("qwen3_moe", True)])
def test_chunks_give_the_loss_and_gradients_of_whole_logits(tmp_path, family, packed):
    run = prepare(tmp_path / "run", f"model={save_hugging_face_model(tmp_path / 'm', family)}", "recipe=bf16")
    with megatron_ranks(run.config.parallel, 0):
        trainer, batch = trainer_of(run), MicroBatch.of(PAIRS, packed)
        logits = trainer.chunks[0](batch.inputs, None, None, packed_seq_params=batch.layout.packing)
        policy = torch.distributions.Categorical(logits=logits[batch.answering].float() / TEMPERATURE)
        weighted(policy.log_prob(batch.targets)).mean().backward()
        expected = [parameter.main_grad.clone() for parameter in trainer.chunks[0].parameters()]
        logprobs, entropy = by_passes(trainer, PAIRS, packed)
        assert_near(logprobs, policy.log_prob(batch.targets), 1e-3)
        assert_near(entropy, policy.entropy(), 1e-3)
        found = [parameter.main_grad for parameter in trainer.chunks[0].parameters()]
        for one, other in zip(found, expected, strict=True):
            assert not other.any() or (one - other).norm() < 0.03 * other.norm()
        assert_near(by_passes(trainer, PAIRS, not packed)[0], logprobs, 0.005)  # attention rounds otherwise


def measure(out, *settings):
    run = prepare(out, "recipe=bf16", *settings)
    with megatron_ranks(run.config.parallel, 0):
        trainer = trainer_of(run)
        by_passes(trainer, PAIRS[:1], packed=False)  # leaves some context ranks without a target
        logprobs, entropy = by_passes(trainer, PAIRS, packed=False)
        assert parallel_state.get_data_parallel_world_size() == 1
        return logprobs, entropy, norm_gradients(trainer), torch.tensor(measure_probe(trainer.chunks, 131)[1])


@pytest.mark.long
def test_context_and_tensor_ranks_give_what_one_rank_gives(tmp_path):
    # Every token takes every expert, so that no rounding changes its route.
    model = f"model={save_hugging_face_model(tmp_path / 'm', 'qwen3_moe', num_experts_per_tok=4)}"
    alone, tensor, both = (
        run_on_ranks(2 ** len(layout), measure, tmp_path / "run", model, *layout)[-1]
        for layout in ([], ["parallel.tensor=2"], ["parallel.tensor=2", "parallel.context=2"])
    )
    for found in (tensor, both):
        for one, other, share in zip(found, alone, (0.005, 0.005, 0.03, 0.005), strict=True):
            assert_near(one, other, share)


def test_packing_makes_the_same_step_under_replay(tmp_path):
    settings = ("steps=1", "checkpoints.save=false", "rollout.replay_routing=true")
    [padded] = train(tmp_path / "padded", *settings)
    [packed] = train(tmp_path / "packed", *settings, "optimizer.micro_batch_tokens=50")
    for name in ("grad_norm", "logprob_gap"):
        assert packed[name] == pytest.approx(padded[name], rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_every_sample_gets_into_one_microbatch_within_the_budget(seed):
    lengths = random.Random(seed).choices([1, 5, 40, 99, 100, 300], k=24)
    groups = within_budget(lengths, 100, fewest=8, multiple=4)
    assert sorted(index for group in groups for index in group) == list(range(24))
    assert len(groups) in range(8, 25, 4) and all(groups)
    assert all(len(group) == 1 or sum(lengths[index] for index in group) <= 100 for group in groups)


def test_no_more_microbatches_than_the_budget_needs():
    assert len(within_budget([10] * 40, 100, fewest=1, multiple=1)) == 4
