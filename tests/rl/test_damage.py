"""A run loses no finished work: not to a failure, and not to a damaged file in its folder."""

import os
import shutil
from unittest.mock import patch

import pytest
import torch.distributed as dist

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.sampler.engine import BuiltInSampler
from megatron_nvfp4.sync import export_checkpoint
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_in, train

pytestmark = pytest.mark.long

SETTINGS = ("optimizer.lr=1e-3", "checkpoints.every=1", "steps=3")
NEWEST, MARKER = "checkpoints/iter_0000002", "checkpoints/latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "stopped", *SETTINGS, "steps=2")
    return folder / "stopped", train(folder / "unbroken", *SETTINGS)


@pytest.fixture
def out(runs, tmp_path):
    return shutil.copytree(runs[0], tmp_path / "run")


def saved(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("iter_*"))


def zero_4_kb(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def cut_the_weights(path):
    """They are a seventh of the file. The rest is the optimizer's, which `load` and `export` do not read."""
    os.truncate(path, path.stat().st_size // 20)


def empty(path):
    os.truncate(path, 0)


def damage(checkpoint, pattern, harm):
    harm(max(checkpoint.glob(pattern), key=lambda path: path.stat().st_size))


@pytest.mark.parametrize(
    ("pattern", "harm", "with_digests"),
    [
        ("*.distcp", zero_4_kb, True),
        ("*.distcp", os.unlink, True),
        ("metadata.json", empty, True),
        ("megatron_nvfp4.json", halve, True),
        ("digests.json", halve, True),
        ("*.distcp", halve, False),
        (".metadata", halve, False),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(runs, out, caplog, pattern, harm, with_digests):
    for path in () if with_digests else out.glob("checkpoints/*/digests.json"):
        path.unlink()
    damage(out / NEWEST, pattern, harm)
    assert train(out, *SETTINGS, resume=True) == runs[1]
    assert "iter_0000002 is damaged" in caplog.text and "Falling back to iter_0000001" in caplog.text
    assert saved(out) == [2, 3] and (out / "checkpoints/damaged-1-iter_0000002").is_dir()


def test_with_no_whole_checkpoint_nothing_is_touched(out, tmp_path):
    for checkpoint in out.glob("checkpoints/iter_*"):
        damage(checkpoint, "*.distcp", zero_4_kb)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=r"(?s)differs from what was saved.*No whole checkpoint") as refusal:
        train(out, *SETTINGS, resume=True)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with RunFolder(out).locked():  # though `refusal` keeps the failed run's objects alive
        assert refusal.value
    with pytest.raises(InputError, match="differs from what was saved"):
        export_checkpoint(out, tmp_path / "export", "nvfp4-rl")
    with pytest.raises(InputError, match="differs from what was saved"):
        train(tmp_path / "next", f"load={out}")


@pytest.mark.parametrize(
    ("pattern", "harm"), [("metadata.json", empty), ("*.distcp", cut_the_weights), (".metadata", empty)]
)
def test_a_damaged_checkpoint_without_digests_is_named_by_load_and_export(out, tmp_path, pattern, harm):
    (out / NEWEST / "digests.json").unlink()
    damage(out / NEWEST, pattern, harm)
    with pytest.raises(InputError, match=r"iter_0000002.* \w+ \w+"):
        train(tmp_path / "next", f"load={out}")
    if pattern != "metadata.json":  # which export does not read
        with pytest.raises(InputError, match=r"iter_0000002.* \w+ \w+"):
            export_checkpoint(out, tmp_path / "export", "nvfp4-rl")


@pytest.mark.parametrize("marker", [None, b"", b"\0\0", b"7"])
def test_a_lost_marker_does_not_restart_the_run(runs, out, caplog, marker):
    (out / MARKER).unlink() if marker is None else (out / MARKER).write_bytes(marker)
    assert train(out, *SETTINGS, resume=True) == runs[1]
    assert "Taking the newest" in caplog.text and not (out / "metrics.superseded.jsonl").exists()


@pytest.mark.parametrize("torn", [b'{"step": 3, "rew', b"\0" * 40, b"\xff\xfe"])
def test_a_torn_line_of_metrics_is_set_aside(runs, out, torn):
    first, _ = (out / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (out / "metrics.jsonl").write_bytes(first + torn)
    assert train(out, *SETTINGS, resume=True) == [runs[1][0], runs[1][2]]
    assert (out / "metrics.superseded.jsonl").read_bytes() == torn + b"\n"


def test_a_full_disk_under_tensorboard_costs_only_that_copy(runs, out, caplog):
    with patch("megatron_nvfp4.rl.output.trackers.RecordWriter.write", side_effect=OSError(28, "No space")):
        assert train(out, *SETTINGS, resume=True) == runs[1]
    assert "TensorBoard gets no more metrics" in caplog.text


def failing_on_call(number, owner, name, error):
    original, calls = getattr(owner, name), []

    def fail(*args, **options):
        calls.append(None)
        if len(calls) == number and dist.get_rank() == dist.get_world_size() - 1:
            raise error
        return original(*args, **options)

    return patch.object(owner, name, fail)


def train_until_it_fails(out, owner, name, error):
    with failing_on_call(3, owner, name, error), pytest.raises(Exception, match="gone") as failure:
        train(out, *SETTINGS, "checkpoints.every=100")
    return failure.value.__notes__


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (BuiltInSampler, "generate", RunError("gone")),
        (BuiltInSampler, "publish", OSError("gone")),
        (Trainer, "backward", MemoryError("gone")),
    ],
)
def test_a_failure_saves_the_finished_steps(runs, tmp_path, owner, name, error):
    [note] = train_until_it_fails(tmp_path, owner, name, error)
    done = len(metrics_in(tmp_path))
    assert saved(tmp_path) == [done] and f"Step {done} is saved" in note
    assert train(tmp_path, *SETTINGS, resume=True) == runs[1]


def test_one_rank_s_dead_engine_makes_all_save(tmp_path):
    run_on_ranks(2, train_until_it_fails, tmp_path, BuiltInSampler, "generate", RunError("gone"))
    assert saved(tmp_path) == [2]


def test_half_a_step_is_never_saved(tmp_path):
    with failing_on_call(4, Trainer, "backward", RunError("gone")), pytest.raises(RunError) as failure:
        train(tmp_path, "optimizer.updates_per_step=2")
    assert failure.value.__notes__ == ["Nothing was saved."] and saved(tmp_path) == []
