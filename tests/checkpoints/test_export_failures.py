"""Bad sources are refused by name, and no failure leaves a folder that looks complete."""

import json
import os
import pickle
import resource
import signal

import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.sync import export_checkpoint
from tests.support.models import config_of
from tests.support.ranks import RankFailure, run_on_ranks
from tests.sync.cases import random_tensors, save, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

CONFIG = config_of("qwen3_moe")
UP = "model.layers.2.mlp.experts.3.up_proj.weight"


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "model", CONFIG, random_tensors(CONFIG))


def assert_refused(source, message, **options):
    with pytest.raises(InputError, match=message):
        export_checkpoint(source, source.parent / "out", "nvfp4-rl", shard_bytes=10_000, **options)
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"has no tensor {UP}"),
        (lambda tensors: tensors[UP][3].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda tensors: tensors["model.norm.weight"][-1].fill_(-torch.inf), "model.norm.weight holds NaN"),
        (lambda tensors: tensors.update({UP: tensors[UP][:32]}), f"{UP} has shape"),
        (lambda tensors: tensors.update({UP: tensors[UP].byte()}), "already quantized"),
        (
            lambda tensors: tensors.update({UP: tensors[UP].to(torch.float8_e4m3fn)}),
            f"{UP}_scale_inv is missing",
        ),
        (lambda tensors: tensors.update({UP.replace("2", "4"): torch.ones(2, 2)}), "does not describe"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, damage, message):
    tensors = random_tensors(CONFIG)
    damage(tensors)
    assert_refused(save(tmp_path / "model", CONFIG, tensors), message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), r"part1\.safetensors, which holds model\.\S+, is missing"),
        (lambda file: os.truncate(file, file.stat().st_size - 1), r"part1\.safetensors is truncated"),
        (lambda file: os.truncate(file, 100), "truncated"),
        (lambda file: file.write_bytes(b"\x02" + bytes(7) + b"[]"), "damaged"),
    ],
)
def test_a_bad_file_is_named(source, damage, message):
    damage(source / "part1.safetensors")
    assert_refused(source, message)


def test_bad_arguments_are_refused(source):
    assert_refused(source, "no device 'tpu'", device="tpu")
    with pytest.raises(InputError, match="not an empty folder"):
        export_checkpoint(source, source, "nvfp4-rl")
    with pytest.raises(InputError, match="Name one with --recipe"):
        export_checkpoint(source, source.parent / "out")
    export_checkpoint(source, source.parent / "out", "nvfp4-rl")
    with pytest.raises(InputError, match=r"already quantized \(modelopt\)"):
        export_checkpoint(source.parent / "out", source.parent / "again", "nvfp4-rl")


def test_a_training_checkpoint_runs_no_code(tmp_path):
    class Mark:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    (checkpoint := tmp_path / "checkpoint").mkdir()
    (checkpoint / "metadata.json").write_text("{}")
    (checkpoint / "config.json").write_text(json.dumps(CONFIG))
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Mark()))
    assert_refused(checkpoint, r"\.metadata is missing or damaged")


def export_until_killed(source, out):
    def track(work):
        yield from work[:-1]
        os.kill(os.getpid(), signal.SIGKILL)

    export_checkpoint(source, out, "nvfp4-rl", shard_bytes=10_000, track=track)


def test_a_kill_leaves_nothing_loadable_and_the_next_export_clears_up(source, tmp_path):
    with pytest.raises(RankFailure, match="-9"):
        run_on_ranks(1, export_until_killed, source, tmp_path / "out")
    assert {path.suffix for path in tmp_path.glob(".out.partial/*")} == {".partial"}
    assert not (tmp_path / "out").exists()
    export_checkpoint(source, tmp_path / "out", "nvfp4-rl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
    assert UP in tensors_in(tmp_path / "out") and not list(tmp_path.glob("out/*.partial"))


def export_without_room(source, out):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(RunError, match=r"Cannot write .*Free some space"):
        export_checkpoint(source, out, "nvfp4-rl")


def test_a_full_disk_leaves_nothing(source, tmp_path):
    run_on_ranks(1, export_without_room, source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
