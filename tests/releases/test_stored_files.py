"""What past releases stored opens whole. Each release's own code wrote the archive in its folder."""

import hashlib
import tarfile
from pathlib import Path

import pytest
import torch

from megatron_nvfp4.cli import main
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.transfer.delta import Delta, IndexedDelta
from megatron_nvfp4.transfer.message import RegionUpdate, decode
from tests.support.plugin_engine import PluginEngine
from tests.support.runs import metrics_in
from tests.sync.cases import as_bytes, assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

# Each release's own third step, when it resumed its run.
THIRD_STEP = {
    "0.1.0": {"step": 3, "reward": 0.325, "response_tokens": 80, "grad_norm": 0.97767},
    "0.3.0": {"step": 3, "reward": 0.4375, "grad_norm": 0.92603, "logprob_gap": 0, "eval_reward": 0.7},
}
# The SHA-256 of all that the engine of release 0.3.0 held after each of its updates.
HELD_AFTER = {
    "full": "58ea0cb10d90d7c9bfd6cfe0ccf747814748f910ed0a3bdabd58547360211c57",
    "delta": "475eec96a7422996aac7bbc8bb74f1734e723b6ed3581674fad635a8bdabf7d8",
}


def unpack(release, folder):
    """As if the release had written the files in this folder, which its run.yaml names."""
    with tarfile.open(Path(__file__).with_name(release) / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    settings = folder / "run/run.yaml"
    settings.write_text(settings.read_text().replace(f"/tmp/v{release[2]}/", f"{folder}/"))


def succeeds(*words):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([str(word) for word in words])


@pytest.mark.parametrize("release", THIRD_STEP)
def test_a_run_resumes(release, tmp_path):
    unpack(release, tmp_path)
    run = tmp_path / "run"
    before = metrics_in(run)
    succeeds("train", "--out", run, "--resume", "--set", "steps=3")
    *earlier, third = metrics_in(run)
    assert earlier == before and len(before) == 2
    assert {key: third[key] for key in THIRD_STEP[release]} == pytest.approx(THIRD_STEP[release], rel=0.02)


@pytest.mark.parametrize("release", THIRD_STEP)
def test_an_export_passes_the_audit_and_is_what_its_run_exports_today(release, tmp_path):
    unpack(release, tmp_path)
    export = tmp_path / "export"
    succeeds("audit", "--model", export, "--checkpoint", export, "--recipe", "nvfp4-rl", "--thorough")
    export_checkpoint(tmp_path / "run", tmp_path / "today")
    assert_same(as_bytes(tensors_in(tmp_path / "today")), as_bytes(tensors_in(export)))


def test_the_files_of_a_full_update_and_of_a_delta_give_the_same_weights(tmp_path):
    unpack("0.3.0", tmp_path)
    engine = PluginEngine(tmp_path / "config.json", "nvfp4-rl")
    for update, expected in HELD_AFTER.items():
        [file] = (tmp_path / "updates" / update).iterdir()
        for window, content in decode(torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)):
            if isinstance(content, Delta):
                content = IndexedDelta.of(content, window.nbytes)
            engine.ranks[0].parameter_map.write(RegionUpdate(window, content))
        held = b"".join(name.encode() + data for name, data in sorted(engine.contents().items()))
        assert hashlib.sha256(held).hexdigest() == expected
