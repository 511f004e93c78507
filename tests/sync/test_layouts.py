"""Under every parallel layout the sync sends the bytes that `export` writes."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from megatron_nvfp4 import InputError, apply_recipe
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.models.planning import footprint
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.learner.passes import MicroBatch
from megatron_nvfp4.rl.setup.config import Optimizer
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from megatron_nvfp4.trainer.checkpoint import save_state
from tests.support.models import FAMILIES, config_of, layout, megatron_model, save_hugging_face_model
from tests.support.ranks import run_on_ranks
from tests.sync.cases import Recorder, as_bytes, assert_same, tensors_in, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

EVERY_LINEAR = "extends: nvfp4-w4a16\nrules: [{layers: 0-2, precision: nvfp4}]"
# Family, recipe, ranks, layout, and settings of the Megatron model.
CASES = {
    "one_rank": ("qwen3_moe", "nvfp4-rl", 1, {}, {}),
    "tensor": ("qwen2_moe", EVERY_LINEAR, 2, {"tensor": 2, "expert_tensor": 2}, {}),
    "sequential_experts": (
        "qwen3_moe",
        "mxfp8",
        4,
        {"expert": 2, "expert_tensor": 2},
        {"moe_grouped_gemm": False},
    ),
    "tied_virtual_stages": (
        "granitemoe",
        "nvfp4-rl",
        4,
        {"tensor": 2, "expert": 2, "pipeline": 2, "virtual_stages": 2},
        {},
    ),
    "latent_attention": ("deepseek_v3", "nvfp4-rl", 2, {"tensor": 2, "expert": 2}, {}),
    "gated_delta": ("qwen3_next", "nvfp4-rl", 2, {"tensor": 2, "expert_tensor": 2}, {}),
    "uneven_stages": ("qwen2_moe", "nvfp4-rl", 2, {"pipeline": 2, "first_stage_layers": 1}, {}),
}
EVERY_FAMILY = {
    f"{family}-{ranks}": (family, "nvfp4-rl", ranks, sizes, {})
    for family in FAMILIES
    for ranks, sizes in ((1, {}), (4, {"tensor": 2, "expert": 2, "pipeline": 2}))
}


def telling_weights(folder, family):
    """Each layer is shifted by its number, and one shard of one expert holds an outlier."""
    file = save_hugging_face_model(folder, family) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if layer := re.search(r"layers\.(\d+)", name):
            tensor += int(layer[1]) / 64
        if re.search(r"layers\.1\..*(experts\.3\.(up|down)_proj|(in|out)put_linear)", name):
            tensor.view(-1)[-1] = 8
    save_file(tensors, file)
    return folder


def sync_and_save(weights, recipe, sizes, overrides, checkpoint):
    with layout(**sizes) as parallel:
        chunks = megatron_model(read_model_config(weights), parallel, weights, **overrides)
        plan = apply_recipe(chunks, recipe, quiet=True)
        engines = [Recorder(), Recorder(dist.get_world_size() - 1, "probe")]
        with WeightSync(chunks, plan, engines, weights, bucket_bytes=20_000, staging_bytes=70_000) as sync:
            result = sync.update()
        save_state(checkpoint, chunks)
    return result, [engine.received for engine in engines], engines[1].probe


@pytest.mark.long
@pytest.mark.parametrize("case", [*CASES, *EVERY_FAMILY])
def test_sync_and_both_exports_agree(tmp_path, case):
    family, recipe, ranks, sizes, overrides = (CASES | EVERY_FAMILY)[case]
    recipe = write_recipe(tmp_path, recipe) if ":" in recipe else recipe
    weights, checkpoint = telling_weights(tmp_path / "weights", family), tmp_path / "checkpoint"
    checkpoint.mkdir()
    outcomes = run_on_ranks(ranks, sync_and_save, weights, recipe, sizes, overrides, checkpoint, timeout=100)

    plan = export_checkpoint(weights, tmp_path / "export", recipe)
    expected = as_bytes(tensors_in(tmp_path / "export"))
    assert_same(outcomes[0][1][0], expected)
    assert_same(outcomes[-1][1][1], expected)
    assert {result.bytes_sent for result, *_ in outcomes} == {
        footprint(plan, describe_model(weights)).packed_bytes
    }
    assert torch.tensor(outcomes[-1][2].logprobs).lt(0).all()

    (checkpoint / "config.json").write_bytes((weights / "config.json").read_bytes())
    export_checkpoint(checkpoint, tmp_path / "from_training", recipe)
    assert_same(as_bytes(tensors_in(tmp_path / "from_training")), expected)


def bytes_written_by_an_update(config):
    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    with layout(expert=2) as parallel:
        chunks = megatron_model(config, parallel)
        with WeightSync(chunks, plan_model("nvfp4-baseline", config), [Recorder()], config) as sync:
            sync.update()
            before = written()
            sync.update()
            return written() - before


def test_only_packed_experts_cross_ranks():
    config = config_of("qwen3_moe", moe_intermediate_size=512)
    root, other = run_on_ranks(2, bytes_written_by_an_update, config, timeout=100)
    owned = 4 * 2 * 3 * 64 * 512
    assert owned * 9 / 16 <= other < owned * 10 / 16
    assert root < owned / 16


def after_an_overlapped_step(config):
    with layout() as parallel:
        chunks = megatron_model(config, parallel)
        plan = apply_recipe(chunks, "nvfp4-rl", quiet=True)
        engine = Recorder()
        settings = Optimizer(lr=0.1, distributed=True, overlap_communication=True)
        trainer = Trainer(chunks, settings, config["vocab_size"], 1.0)
        with WeightSync(trainer.chunks, plan, [engine], config) as sync:
            trainer.update([MicroBatch.of([([1, 2], [3, 4, 5])])], lambda _, logprobs: -logprobs)
            sync.update()
            at_once = engine.received
            trainer.chunks[0].start_param_sync(force_sync=True)
            sync.update()
        with (
            WeightSync(chunks, plan, [Recorder()], config) as bare,
            pytest.raises(InputError, match="DDP-wrapped"),
        ):
            bare.update()
        return at_once, engine.received


def test_an_overlapped_parameter_gather_is_finished_first():
    assert_same(*run_on_ranks(2, after_an_overlapped_step, config_of("qwen3_moe"), timeout=100)[0])
