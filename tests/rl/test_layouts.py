"""`train` on up to four ranks: every layout makes the same step, and resumes on another."""

import json

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.layout_check import check_layout
from tests.support.models import config_of
from tests.support.ranks import run_on_ranks
from tests.support.runs import train

pytestmark = pytest.mark.long

LAYOUTS = {
    "data": (2, []),
    "tensor": (2, ["parallel.tensor=2"]),
    "expert": (2, ["parallel.expert=2", "recompute=true"]),
    "context": (2, ["parallel.context=2", "optimizer.micro_batch_tokens=40"]),
    "packed_stages": (
        2,
        ["parallel.pipeline=2", "parallel.virtual_stages=2", "optimizer.micro_batch_tokens=30"],
    ),
    "expert_tensor": (2, ["parallel.expert_tensor=2"]),
    "uneven_pipeline": (2, ["parallel.pipeline=2", "parallel.first_stage_layers=1"]),
    "virtual_stages": (2, ["parallel.pipeline=2", "parallel.virtual_stages=2"]),
    "tensor_expert_pipeline": (4, ["parallel.tensor=2", "parallel.expert=2", "parallel.pipeline=2"]),
    "overlapped_gather": (
        4,
        ["parallel.expert=2", "optimizer.distributed=true", "optimizer.overlap_communication=true"],
    ),
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = tmp_path_factory.mktemp("model") / "config.json"
    model.write_text(json.dumps(config_of("qwen2_moe", tie_word_embeddings=True)))
    return [f"model={model}", "optimizer.micro_batch_size=2", "optimizer.lr=1e-2", "rollout.temperature=0.8"]


@pytest.fixture(scope="module")
def one_rank_run(tmp_path_factory, settings):
    return run_on_ranks(1, train, tmp_path_factory.mktemp("run"), *settings)[0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_makes_the_same_step(tmp_path, settings, one_rank_run, name):
    ranks, layout = LAYOUTS[name]
    first, second = run_on_ranks(ranks, train, tmp_path, *settings, *layout)[0]
    expected = one_rank_run[0]
    assert (first["reward"], first["sync_bytes"]) == (expected["reward"], expected["sync_bytes"])
    assert first["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)
    # The rate is so high that a sampler with the first step's weights would be 0.5 away.
    assert max(first["logprob_gap"], second["logprob_gap"]) < 0.1


def test_the_warm_up_runs_under_virtual_stages(tmp_path):
    layout = ("parallel.pipeline=2", "parallel.virtual_stages=2", "optimizer.micro_batch_size=4")
    [line] = run_on_ranks(2, train, tmp_path, *layout, "steps=1", "sorting.warmup_steps=20")[0]
    assert line["reward"] < 0.1  # it writes digits now; untrained, a fifth of its bytes are letters


def test_too_few_microbatches_for_virtual_stages_are_refused():
    config = load_run_config("tiny", ["parallel.pipeline=2", "parallel.virtual_stages=2"])
    with pytest.raises(InputError, match="at least 4 microbatches"):
        check_layout(config, 2)
