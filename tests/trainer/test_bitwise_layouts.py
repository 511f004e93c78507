"""Bitwise mode under tensor, sequence, context and expert-tensor parallelism."""

import pytest
import torch
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.trainer.sequences import SequenceLayout
from tests.support.models import config_of, layout, megatron_model, with_every_expert
from tests.support.ranks import run_on_ranks

EVERYTHING = "extends: nvfp4-rl\nrules: [{layers: 0-2, precision: nvfp4}]\n"
LENGTHS = [13, 30, 70]
FAMILIES = ("qwen2_moe", "glm4_moe", "deepseek_v2", "deepseek_v3", "qwen3_next")
# Enough for tensor and context parallelism together, since both split a gated delta layer by its heads.
SIZES = {"vocab_size": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
TOKENS = torch.randint(128, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))


def forward(model, packed, **options):
    """The places of this rank's tokens, and the model's result for them."""
    batch = SequenceLayout.of(LENGTHS, packed)
    real = batch.places >= 0
    out = model(batch.arrange(TOKENS, 0), None, None, packed_seq_params=batch.packing, **options)
    return batch.places[real], out[real]


def losses(model, packed):
    return forward(model, packed, labels=SequenceLayout.of(LENGTHS, packed).arrange(TOKENS.roll(1), 0))


@torch.no_grad()
def outputs(family, recipe, sizes, packed, **overrides):
    with layout(**sizes) as parallel:
        [model] = megatron_model(config_of(family, **SIZES), parallel, **overrides)
        apply_recipe(model, recipe, bitwise=True, quiet=True)
        places, logits = forward(model.eval(), packed)
        return places, gather_from_tensor_model_parallel_region(logits), losses(model, packed)[1]


def gradient_errors(family, sizes, packed):
    with layout(**sizes) as parallel:
        config = config_of(family, **SIZES, **with_every_expert(family))
        [plain], [model] = (megatron_model(config, parallel) for _ in range(2))
        apply_recipe(model, "bf16", bitwise=True, quiet=True)
        for one in (plain, model):
            losses(one, packed)[1].sum().backward()
            for parameter in one.parameters():  # context ranks' parts may differ, but not their sum
                torch.distributed.all_reduce(parameter.grad, group=one.pg_collection.cp)
        return {
            f"{family} {name}": float(
                (ours.grad - ordinary.grad).float().norm() / ordinary.grad.float().norm()
            )
            for (name, ours), ordinary in zip(model.named_parameters(), plain.parameters(), strict=True)
        }


def compare(everything, sizes, packed):
    cases = [(family, "nvfp4-rl", {}) for family in FAMILIES] + [("qwen2_moe", everything, {})]
    if "context" not in sizes:
        cases.append(("qwen2_moe", everything, {"sequence_parallel": False}))
    if "expert_tensor" in sizes:
        cases = [cases[0], ("qwen2_moe", "mxfp8", {}), ("qwen2_moe", "nvfp4-rl", {"moe_grouped_gemm": False})]
    for family, recipe, overrides in cases:
        order, *whole = outputs(family, recipe, {}, True)
        places, *own = outputs(family, recipe, sizes, packed, **overrides)
        assert order.equal(torch.arange(len(TOKENS), device=current_device()))
        assert all(mine.equal(every[places]) for mine, every in zip(own, whole, strict=True)), family
    families = FAMILIES[:1] if "expert_tensor" in sizes else FAMILIES
    errors = {name: error for one in families for name, error in gradient_errors(one, sizes, packed).items()}
    large = {name: error for name, error in errors.items() if not error < 0.08}
    assert not large, large


@pytest.mark.parametrize(
    ("ranks", "sizes", "packed"),
    [
        pytest.param(2, {"tensor": 2}, False, marks=pytest.mark.slow),
        pytest.param(2, {"tensor": 2, "expert_tensor": 2}, True, marks=pytest.mark.long),
        pytest.param(4, {"tensor": 2, "context": 2, "expert": 4}, True, marks=pytest.mark.long),
    ],
)
def test_a_layout_has_one_rank_s_bits_and_the_ordinary_gradients(tmp_path, ranks, sizes, packed):
    (tmp_path / "recipe.yaml").write_text(EVERYTHING)
    run_on_ranks(ranks, compare, tmp_path / "recipe.yaml", sizes, packed, timeout=600)
