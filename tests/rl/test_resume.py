"""Checkpoints: exact resumption, kills, other layouts, other recipes, and plain Megatron on both sides."""

import json
import os
import resource
import shutil
import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.checkpoints.record import read_record
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.sync import export_checkpoint
from tests.support.models import layout, megatron_model
from tests.support.ranks import RankFailure, run_on_ranks
from tests.support.runs import metrics_in, prepare, train

pytestmark = pytest.mark.long

SETTINGS = ("steps=4", "optimizer.lr=1e-3", "objective.kl_coefficient=0.1", "optimizer.micro_batch_size=4")


def tensors_in(checkpoint):
    """Read with PyTorch alone."""
    described = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in described.items()
        if hasattr(entry, "size")
    }
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    return state


def final(out, step=4):
    return tensors_in(out / "checkpoints" / f"iter_{step:07d}")


def resume(out, *settings, **options):
    return train(out, *SETTINGS, *settings, resume=True, **options)


def assert_same_run(out, expected):
    assert metrics_in(out) == metrics_in(expected)
    torch.testing.assert_close(final(out), final(expected), rtol=0, atol=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_on_ranks(1, resume, out)
    assert any(key.startswith("optimizer.state.exp_avg_sq.") for key in final(out))
    return out


def test_resuming_is_exact(tmp_path, unbroken):
    run_on_ranks(1, resume, tmp_path, "steps=2")
    run_on_ranks(1, resume, tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("setting", ["optimizer.trainable_layers=last 2", "optimizer.name=sgd"])
def test_the_ways_to_save_memory_resume_exactly_and_export(tmp_path, setting):
    train(tmp_path / "unbroken", setting)
    train(tmp_path / "resumed", setting, "steps=1")
    assert train(tmp_path / "resumed", setting, resume=True) == metrics_in(tmp_path / "unbroken")
    torch.testing.assert_close(
        final(tmp_path / "resumed", 2), final(tmp_path / "unbroken", 2), rtol=0, atol=0
    )
    export_checkpoint(tmp_path / "resumed", tmp_path / "export", "nvfp4-rl")
    assert (tmp_path / "export" / "hf_quant_config.json").exists()


def killed_while_saving(out, target):
    """Dies in the second save, at the call named `target`."""
    module, name = {"shards": (dist_checkpointing.serialization, "save_config"), "marker": (Path, "replace")}[
        target
    ]
    original = getattr(module, name)

    def die_in_second_save(*args):
        due = (out / "metrics.jsonl").exists() and len(metrics_in(out)) == 4
        if due and (target == "shards" or "latest" in str(args[1])):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    with patch.object(module, name, die_in_second_save):
        resume(out, "checkpoints.every=2", "checkpoints.keep=1")


@pytest.mark.parametrize("target", ["shards", "marker"])
def test_a_kill_in_the_middle_of_a_save_loses_nothing(tmp_path, unbroken, target):
    with pytest.raises(RankFailure, match=r"exit codes \[-9\]"):
        run_on_ranks(1, killed_while_saving, tmp_path, target)
    assert (tmp_path / "checkpoints" / "latest_checkpointed_iteration.txt").read_text() == "2"
    run_on_ranks(1, resume, tmp_path, "checkpoints.keep=1")
    assert_same_run(tmp_path, unbroken)
    assert len((tmp_path / "metrics.superseded.jsonl").read_text().splitlines()) == 2
    assert [path.name for path in (tmp_path / "checkpoints").glob("iter_*")] == ["iter_0000004"]


def signalled_on_last_rank(out):
    step = loop.Loop.step

    def step_and_signal(self):
        if self.progress.steps == 1 and torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self)

    with patch.object(loop.Loop, "step", step_and_signal), pytest.raises(RunError, match="after step 2 of 4"):
        resume(out)


def test_a_signal_to_one_rank_makes_all_save_and_stop(tmp_path):
    run_on_ranks(2, signalled_on_last_rank, tmp_path)
    assert read_record(tmp_path / "checkpoints" / "iter_0000002").progress == {
        "steps": 2,
        "problems": 4,
        "weight_version": 2,
    }


@pytest.mark.parametrize("optimizer", ["optimizer.distributed=false", "optimizer.distributed=true"])
def test_the_whole_state_passes_through_another_layout(tmp_path, optimizer):
    """With a rate of 0 and nothing to learn, the step on the other layout only decays Adam's moments."""
    run_on_ranks(2, resume, tmp_path, optimizer, "steps=2")
    other = ("parallel.tensor=2", "parallel.expert=2", "parallel.pipeline=2", "parallel.virtual_stages=2")
    idle = ("steps=3", "optimizer.lr=0", "reward=exact", "objective.kl_coefficient=0")
    metrics = run_on_ranks(4, partial(resume, changes=["reward"]), tmp_path, optimizer, *other, *idle)[0]
    assert [line["step"] for line in metrics] == [1, 2, 3]
    before, after = final(tmp_path, 2), final(tmp_path, 3)
    decay = {"exp_avg": 0.9, "exp_avg_sq": 0.98}
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        factor = decay.get(key.split(".")[2], 1) if key.startswith("optimizer.state.") else 1
        assert tensor.any(), key
        torch.testing.assert_close(after[key], tensor * factor, rtol=1e-6 * (factor != 1), atol=0, msg=key)


def distributed_runs(folder):
    settings = ("optimizer.distributed=true", "optimizer.overlap_communication=true", "parallel.expert=2")
    resume(folder / "unbroken", *settings)
    resume(folder / "resumed", *settings, "steps=2")
    resume(folder / "resumed", *settings)


def test_resuming_the_distributed_optimizer_is_exact(tmp_path):
    run_on_ranks(2, distributed_runs, tmp_path)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_another_recipe_needs_the_flag(tmp_path):
    resume(tmp_path / "run", "steps=1")
    (tmp_path / "renamed.yaml").write_text("extends: nvfp4-rl\ndescription: The same.")
    resume(tmp_path / "run", "steps=2", f"recipe={tmp_path / 'renamed.yaml'}")
    with pytest.raises(InputError, match=r"trained under recipe 'renamed'.*--change-recipe"):
        resume(tmp_path / "run", "recipe=nvfp4-rl-no-four-over-six")
    with pytest.raises(InputError, match="configs differ in rope_theta"):
        resume(tmp_path / "run", "model_overrides.rope_theta=500")
    with pytest.raises(InputError, match="started with seed=0"):
        resume(tmp_path / "run", "seed=1")
    resume(tmp_path / "run", "steps=3", "recipe=mxfp8", changes=["recipe"])
    assert read_record(tmp_path / "run" / "checkpoints" / "iter_0000003").recipe.name == "mxfp8"


def test_a_run_s_own_settings_load_back(unbroken, tmp_path):
    stored, used = load_run_config(unbroken / "run.yaml"), prepare(tmp_path, *SETTINGS).config
    assert stored == used.model_copy(update={"recipe": str(unbroken / "recipe.yaml")})


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "megatron_nvfp4.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        read_record(tmp_path)


def test_a_users_own_run_yaml_is_no_run_to_resume(tmp_path):
    (tmp_path / "run.yaml").write_text("extends: tiny  # mine")
    with pytest.raises(InputError, match="is not empty"):
        train(tmp_path, resume=True)
    assert (tmp_path / "run.yaml").read_text() == "extends: tiny  # mine"


def test_a_run_that_was_overtaken_while_it_started_keeps_off(tmp_path):
    late = prepare(tmp_path, resume=True)
    metrics = train(tmp_path, "steps=1")
    with pytest.raises(InputError, match="Another run saved"):
        loop.train(late)
    assert metrics_in(tmp_path) == metrics


def test_a_resumed_run_drops_the_engines_old_weights(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    for name in ("weights-0123456789ab", ".weights-0123456789abcdef.partial", "weights-mine"):
        (out / "engine_weights" / name).mkdir(parents=True)
    train(out, *SETTINGS, resume=True)
    assert [path.name for path in (out / "engine_weights").iterdir()] == ["weights-mine"]


def test_a_loaded_policy_is_not_warmed_up_again(unbroken, tmp_path):
    warm = "sorting.warmup_steps=5"
    assert prepare(tmp_path, warm).warms_up and not prepare(tmp_path, warm, f"load={unbroken}").warms_up


def test_a_lock_that_outlives_its_run_for_a_moment_is_waited_for(tmp_path):
    folder = prepare(tmp_path).folder
    with ExitStack() as dying, patch("time.sleep", side_effect=lambda _: dying.close()) as sleep:
        dying.enter_context(folder.locked())
        with folder.locked():
            sleep.assert_called_once()


def test_a_second_run_in_a_folder_never_reaches_the_engines(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "connect_sampler", lambda *_: pytest.fail("it would overwrite their weights"))
    with prepare(tmp_path, resume=True).folder.locked(), pytest.raises(InputError, match="Another run"):
        train(tmp_path, resume=True)


def plain_megatron_model():
    """Megatron's own local spec, with sequential experts: nothing of ours but the sizes."""
    config = megatron_model(read_model_config(load_run_config("tiny").model), perform_initialization=True)[
        0
    ].config
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    return GPTModel(config, spec, 256, 16, position_embedding_type="rope").bfloat16()


@pytest.mark.filterwarnings("ignore:GPTModel was called without")
def test_a_plain_bf16_checkpoint_starts_a_run(tmp_path):
    (tmp_path / "plain").mkdir()
    with layout():
        model = plain_megatron_model()
        model.decoder.layers[2].pre_mlp_layernorm.weight.data.fill_(3)
        dist_checkpointing.save(model.sharded_state_dict(), tmp_path / "plain")
    train(tmp_path / "run", "steps=1", "optimizer.lr=0", f"load={tmp_path / 'plain'}")
    ours = final(tmp_path / "run", 1)
    for key, tensor in tensors_in(tmp_path / "plain").items():
        assert torch.equal(ours[key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")], tensor), key


@pytest.mark.filterwarnings("ignore:GPTModel was called without")
def test_our_checkpoint_loads_into_a_plain_megatron_model(unbroken):
    with layout():
        model = plain_megatron_model()
        for layer in model.decoder.layers:  # the local spec's one departure from TE's keys
            layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        folder = unbroken / "checkpoints" / "iter_0000004"
        model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, folder)["model"])
    expected = final(unbroken)["decoder.layers.mlp.experts.experts.linear_fc1.weight"][1, 2]
    assert torch.equal(model.decoder.layers[1].mlp.experts.local_experts[2].linear_fc1.weight.cpu(), expected)


def resume_with_files_of_at_most(size, out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with pytest.raises(RunError, match="Cannot write the checkpoint"):
        resume(out)


def test_a_full_disk_is_a_message_and_loses_nothing(tmp_path, unbroken):
    run_on_ranks(1, resume, tmp_path, "steps=2")
    run_on_ranks(1, resume_with_files_of_at_most, 200_000, tmp_path)
    run_on_ranks(1, resume, tmp_path)
    assert_same_run(tmp_path, unbroken)
