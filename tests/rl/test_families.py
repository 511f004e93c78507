"""`train`'s options on each kind of attention, and on routers with a bias."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError
from megatron_nvfp4.rl.learner import policies
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.trainer.ranks import megatron_ranks
from megatron_nvfp4.trainer.shards import router_corrections
from tests.rl.test_long_responses import PAIRS, assert_near, by_passes, norm_gradients, trainer_of
from tests.support.models import config_of, save_hugging_face_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import prepare, train
from tests.sync.cases import save, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

# Every token takes every expert, and attends to every token, so that no rounding changes a choice.
SMOOTH = {
    "deepseek_v3": {"n_group": 1, "num_experts_per_tok": 8},
    "glm_moe_dsa": {"n_group": 1, "num_experts_per_tok": 8, "index_topk": 64},
    "qwen3_5_moe_text": {"num_experts_per_tok": 4, "initializer_range": 0.05},
}


def measure(out, packed, *settings):
    run = prepare(out, "recipe=bf16", *settings)
    with megatron_ranks(run.config.parallel, 0):
        trainer = trainer_of(run)
        for parameter in trainer.chunks[0].parameters():
            if not parameter.requires_grad:
                parameter.main_grad = parameter.new_zeros(0, dtype=float)
        return by_passes(trainer, PAIRS, packed)[0], norm_gradients(trainer)


@pytest.mark.long
@pytest.mark.parametrize("family", SMOOTH)
def test_split_and_packed_sequences_give_the_same_gradient(tmp_path, family):
    model = f"model={save_hugging_face_model(tmp_path / 'model', family, **SMOOTH[family])}"
    expected = measure(tmp_path / "run", False, model)
    for packed, layout in ((True, "parallel.tensor=2"), (False, "parallel.context=2")):
        found = run_on_ranks(2, measure, tmp_path / "run", packed, model, layout, "recompute=true")[-1]
        assert_near(found[0], expected[0], 0.005)
        assert_near(found[1], expected[1], 0.04)


def in_two_parts(out, *settings):
    train(out, *settings, "steps=1")
    return train(out, *settings, resume=True)


@pytest.mark.long
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3_next"])
def test_a_run_resumes_exactly_and_moves_neither_router_biases_nor_the_indexer(tmp_path, family):
    model = save_hugging_face_model(tmp_path / "model", family, vocab_size=256, initializer_range=0.05)
    settings = [f"model={model}", "optimizer.lr=1e-3", "optimizer.weight_decay=0.1", "parallel.expert=2"]
    settings += ["optimizer.distributed=true", "rollout.replay_routing=true", "objective.kl_coefficient=0.1"]
    whole = run_on_ranks(2, train, tmp_path / "whole", *settings)[0]
    resumed = run_on_ranks(2, in_two_parts, tmp_path / "parts", *settings)[0]
    for key in ("reward", "grad_norm", "logprob_gap"):
        assert resumed[1][key] == whole[1][key]
    assert whole[1]["grad_norm"] > 0 and whole[1]["logprob_gap"] < 0.05
    export_checkpoint(tmp_path / "whole", tmp_path / "out", "bf16")
    before, after = tensors_in(model), tensors_in(tmp_path / "out")
    fixed = [name for name in before if "correction" in name or "indexer" in name]
    assert all(after[name].float().equal(before[name].float()) for name in fixed)
    assert all(not after[name].float().equal(before[name].float()) for name in before if "A_log" in name)


@pytest.mark.long
def test_kimi_in_block_fp8_trains_as_deepseek_with_the_same_values(tmp_path):
    config = config_of("deepseek_v3", vocab_size=256)
    plain = tensors_in(save_hugging_face_model(tmp_path / "start", "deepseek_v3", vocab_size=256))
    fp8 = dict(plain)
    for name in [name for name in plain if "_proj" in name]:
        rows, columns = plain[name].shape
        scales = 0.5 + torch.rand(-(-rows // 32), -(-columns // 32))
        fp8 |= {name: plain[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        plain[name] = (fp8[name].float() * torch.kron(scales, torch.ones(32, 32))[:rows, :columns]).bfloat16()
    declared = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    save(tmp_path / "deepseek", config, plain)
    save(tmp_path / "kimi", config | {"model_type": "kimi_k2", "quantization_config": declared}, fp8)
    deepseek, kimi = (
        train(tmp_path / f"{name}.run", f"model={tmp_path / name}") for name in ("deepseek", "kimi")
    )
    assert kimi == deepseek and kimi[-1]["grad_norm"] > 0


def test_router_biases_outlast_the_warm_up(tmp_path):
    model = save_hugging_face_model(tmp_path / "model", "glm4_moe", vocab_size=256)
    run = prepare(tmp_path / "run", f"model={model}", "sorting.warmup_steps=1", "sorting.warmup_batch_size=2")
    with megatron_ranks(run.config.parallel, 0):
        policies.fill_starting_weights(
            chunks := policies.unfilled_policy(run.policy, True),
            run.policy,
            run.starting_weights,
            Display(shown=False),
        )
    stored = tensors_in(model)["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert stored.any() and router_corrections(chunks)[0].equal(stored.float())


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("mixtral", {"sliding_window": 16}, [], "has a sliding_window"),
        ("deepseek_v3", {"rope_interleave": False}, [], "has rope_interleave turned off"),
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared", "full"]}, [], "indexers in other"),
        (
            "glm_moe_dsa",
            {},
            ["parallel.pipeline=2", "parallel.first_stage_layers=1"],
            "layer 1 begins a stage",
        ),
        ("qwen3_next", {"linear_num_key_heads": 1}, ["parallel.tensor=2"], "1 linear key heads cannot"),
    ],
)
def test_what_would_compute_another_model_is_refused(
    tmp_path, monkeypatch, family, changes, settings, message
):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family, **changes)))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=message):
        prepare(tmp_path / "run", f"model={tmp_path / 'config.json'}", *settings)


def test_a_shared_expert_of_width_zero_trains_or_is_named(tmp_path):
    model = save_hugging_face_model(tmp_path / "model", "deepseek_v3", vocab_size=256, n_shared_experts=0)
    [line] = train(tmp_path / "run", f"model={model}", "recipe=bf16", "steps=1", "checkpoints.save=false")
    assert line["grad_norm"] > 0 and line["logprob_gap"] < 0.05
    with pytest.raises(InputError, match="shared_expert_intermediate_size of 0"):
        prepare(tmp_path / "other", "model_overrides.shared_expert_intermediate_size=0")
