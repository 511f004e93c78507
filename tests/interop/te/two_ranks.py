"""Run under torchrun: TE's modules, split over two ranks. Exits non-zero if a check fails."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformer_engine.pytorch as te

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.trainer.checkpoint import load_state, save_state
from megatron_nvfp4.trainer.quantize.report import running_numerics
from megatron_nvfp4.trainer.ranks import process_group
from megatron_nvfp4.trainer.sites import find_sites
from tests.interop.te.without_gpu import blackwell, gather_and_quantize
from tests.support.models import config_of, megatron_model
from tests.support.probes import EVERYTHING, assert_same_linears, probe_linears
from tests.trainer.test_bitwise_layouts import losses

CONFIG = config_of("qwen2_moe", vocab_size=128)


def te_chunks(parallel):
    return megatron_model(CONFIG, parallel, use_cpu_initialization=True)


def check_expert_tensor_parallelism_is_refused_unless_accepted():
    with blackwell(expert_tensor=2) as parallel:
        with pytest.raises(InputError, match="Set the expert tensor parallel size to 1"):
            apply_recipe(te_chunks(parallel), "nvfp4-rl")
        apply_recipe(te_chunks(parallel), "nvfp4-rl", allow_split_scales=True)
        apply_recipe(te_chunks(parallel), "mxfp8")  # has no outer scale to split


def check_per_token_scales_are_refused_behind_a_sequence_gather(recipe):
    with blackwell(tensor=2) as parallel, pytest.raises(InputError, match="with sequence parallelism"):
        apply_recipe(te_chunks(parallel), recipe, allow_split_scales=True)


def check_layer_numbers_are_global():
    with blackwell(pipeline=2, virtual_stages=2) as parallel:
        chunks = te_chunks(parallel)
        apply_recipe(chunks, "nvfp4-rl")
        layers = {site.position.index for site in find_sites(chunks) if running_numerics(site.linear).weights}
        assert layers == [{2}, {1}][torch.distributed.get_rank()]


def check_portable_linears_do_te_s_communication(recipe):
    views = []
    for sizes in ({}, {"tensor": 2, "expert_tensor": 2}):
        with blackwell(**sizes) as parallel:
            chunks = te_chunks(parallel)
            views.append(probe_linears(chunks, apply_recipe(chunks, recipe, backend="reference"), CONFIG))
    assert views[0].keys() == views[1].keys()
    assert_same_linears(views[1], views[0])


@torch.no_grad()
def check_each_rank_s_rows_are_padded_under_sequence_parallelism(recipe):
    Path(recipe).write_text("extends: mxfp8\nrules: [{modules: [attention, dense_mlp], precision: mxfp8}]")
    logits = []
    with (
        blackwell(tensor=2) as parallel,
        patch.object(te.distributed, "_all_gather_mxfp8", gather_and_quantize),
    ):
        for backend in ("reference", "te"):
            [model] = megatron_model(
                CONFIG, parallel, use_cpu_initialization=True, bias_activation_fusion=False
            )
            apply_recipe(model, recipe, backend=backend)
            logits.append(model(torch.arange(30).view(3, 10), None, None))
    assert torch.equal(*logits)


@torch.no_grad()
def check_bitwise_mode_has_one_rank_s_bits(family):
    results = []
    for sizes in ({}, {"tensor": 2}, {"context": 2}):
        with blackwell(**sizes) as parallel:
            [model] = megatron_model(config_of(family, vocab_size=128), parallel, use_cpu_initialization=True)
            apply_recipe(model, "nvfp4-rl", backend="reference", bitwise=True, quiet=True)
            results.append(losses(model, packed=True))
    assert all(own.equal(results[0][1][places]) for places, own in results[1:])


def check_a_checkpoint_written_without_te_loads(folder):
    with blackwell(expert=2) as parallel:
        expected, chunks = te_chunks(parallel), te_chunks(parallel)
        for parameter in chunks[0].parameters():
            parameter.data.zero_()
        apply_recipe(chunks, "nvfp4-rl")
        load_state(folder / "portable", chunks)
        assert all(map(torch.equal, chunks[0].parameters(), expected[0].parameters()))
        save_state(folder / "te", chunks)


if __name__ == "__main__":
    with process_group(), tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        Path(file.name).write_text(EVERYTHING)
        check_expert_tensor_parallelism_is_refused_unless_accepted()
        check_per_token_scales_are_refused_behind_a_sequence_gather(file.name)
        check_layer_numbers_are_global()
        check_portable_linears_do_te_s_communication(file.name)
        check_each_rank_s_rows_are_padded_under_sequence_parallelism(file.name)
        check_bitwise_mode_has_one_rank_s_bits("qwen2_moe")
        check_bitwise_mode_has_one_rank_s_bits("deepseek_v3")
        for folder in sys.argv[1:]:
            check_a_checkpoint_written_without_te_loads(Path(folder))
