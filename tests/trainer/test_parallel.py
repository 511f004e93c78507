"""From one checkpoint, every layout has the same plan, the same bytes and the same linears."""

from contextlib import redirect_stderr
from io import StringIO

import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.trainer.checkpoint import load_state, save_state
from tests.support.models import config_of, layout, megatron_model
from tests.support.probes import EVERYTHING, assert_same_linears, probe_linears
from tests.support.ranks import run_on_ranks

CONFIG = config_of("qwen2_moe", vocab_size=128)
LAYOUTS = {
    "tensor": (2, {"tensor": 2}, {}),
    "expert_tensor": (4, {"expert": 2, "expert_tensor": 2}, {}),
    "sequential_experts": (2, {"tensor": 2, "expert_tensor": 2}, {"moe_grouped_gemm": False}),
    "uneven_stages": (3, {"pipeline": 3, "last_stage_layers": 2}, {}),
    "virtual_stages": (4, {"pipeline": 2, "virtual_stages": 2, "tensor": 2, "expert": 2}, {}),
}


def observe(folder, sizes, overrides):
    with layout(**sizes) as parallel, redirect_stderr(StringIO()) as table:
        chunks = megatron_model(CONFIG, parallel, **overrides)
        plan = apply_recipe(chunks, folder / "recipe.yaml")
        for chunk in chunks:
            for parameter in chunk.parameters():
                parameter.data.zero_()
        load_state(folder / "checkpoint", chunks)
        return dict(plan.items()), table.getvalue(), probe_linears(chunks, plan, CONFIG)


def save_checkpoint(folder):
    with layout():
        chunks = megatron_model(CONFIG)
        for parameter in chunks[0].parameters():
            parameter.data.view(-1)[-1] = 2  # an outlier in one shard
        save_state(folder / "checkpoint", chunks)
    return observe(folder, {}, {})


@pytest.fixture(scope="module")
def one_rank_view(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "recipe.yaml").write_text(EVERYTHING)
    (folder / "checkpoint").mkdir()
    return folder, *run_on_ranks(1, save_checkpoint, folder)[0]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.long
def test_a_layout_agrees_with_one_rank(one_rank_view, name):
    folder, plan, table, expected = one_rank_view
    count, sizes, overrides = LAYOUTS[name]
    ranks = run_on_ranks(count, observe, folder, sizes, overrides)
    assert [rank[0] for rank in ranks] == [plan] * count
    assert [rank[1] for rank in ranks] == [table] + [""] * (count - 1)
    assert {key for rank in ranks for key in rank[2]} == set(expected)
    assert len(expected) == 4 + 12 + 12 + 10
    for _, _, found in ranks:
        assert_same_linears(found, expected)


def refusals():
    messages = []
    with layout(pipeline=2, virtual_stages=2) as parallel, pytest.raises(InputError) as refusal:
        apply_recipe(megatron_model(CONFIG, parallel)[0], "nvfp4-rl")
    messages.append(str(refusal.value))
    with layout(expert_tensor=2) as parallel, pytest.raises(InputError) as refusal:
        apply_recipe(megatron_model(CONFIG | {"moe_intermediate_size": 48}, parallel), "nvfp4-rl")
    return [*messages, str(refusal.value)]


def test_missing_chunks_and_cut_blocks_are_refused_on_every_rank():
    for missing, cut in run_on_ranks(2, refusals):
        assert "Layers [2, 3] of 4 are in none of the chunks" in missing
        assert "input width of 24 on each rank" in cut


def output_with_nan_in_one_shard():
    with layout(expert_tensor=2) as parallel:
        [model] = megatron_model(CONFIG, parallel)
        apply_recipe(model, "nvfp4-rl", quiet=True)
        x = torch.ones(2, 32).bfloat16()
        x[0, 0] = torch.nan if dist.get_rank() == 1 else 1
        return model.decoder.layers[1].mlp.experts.linear_fc2(x, [2, 0, 0, 0])[0].isnan().all(1).tolist()


def test_a_nan_survives_the_reduction_of_amax():
    assert run_on_ranks(2, output_with_nan_in_one_shard) == [[True, False]] * 2
