"""Ctrl-C and SIGKILL, sent from outside to a process that is held in the middle of its work."""

import json
import subprocess
import sys

import pytest

from megatron_nvfp4 import apply_recipe, cli
from megatron_nvfp4.sync import SGLangEngine, WeightSync, export_checkpoint
from tests.rl.test_resume import SETTINGS, assert_same_run, resume
from tests.support.models import config_of, layout, megatron_model
from tests.support.ranks import run_on_ranks
from tests.support.runs import SHORT, metrics_in
from tests.support.stand_in_server import stand_in_server
from tests.support.victim import (
    INTERRUPTED,
    KILLED,
    Victim,
    command_of,
    descendants,
    leaving_no_process,
    until,
)
from tests.sync.cases import as_bytes, assert_same, random_tensors, save, tensors_in

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]

CONFIG = config_of("qwen3_moe")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_on_ranks(1, resume, out)
    return out


@pytest.mark.parametrize(
    ("place", "how", "code"),
    [
        ("sync", "ctrl-c twice", INTERRUPTED),
        ("sync", "kill", KILLED),
        ("write", "ctrl-c", 1),
        pytest.param("sync", "ctrl-c", 1, marks=pytest.mark.slow),
        pytest.param("write", "ctrl-c twice", INTERRUPTED, marks=pytest.mark.slow),
        pytest.param("write", "kill", KILLED, marks=pytest.mark.slow),
    ],
)
def test_train_goes_on_as_if_it_had_never_stopped(tmp_path, unbroken, place, how, code):
    out = tmp_path / "run"
    marker = out / "checkpoints" / "latest_checkpointed_iteration.txt"
    settings = [f"--set={setting}" for setting in (*SHORT, *SETTINGS, "checkpoints.every=1")]
    victim = Victim(tmp_path, place, cli.main, ["train", "--out", str(out), *settings], due=marker)
    ended = victim.stop(how)
    assert int(marker.read_text()) == (len(metrics_in(out)) if how == "ctrl-c" else 1)
    run_on_ranks(1, resume, out)
    assert_same_run(out, unbroken)
    assert not list(out.rglob("*.partial"))
    assert ended == code and "Traceback" not in victim.log.read_text()


@pytest.mark.parametrize("place", ["commit", "write"])
@pytest.mark.parametrize(("how", "code"), [("ctrl-c", INTERRUPTED), ("kill", KILLED)])
def test_export_leaves_its_source_and_no_half_checkpoint(tmp_path, place, how, code):
    (folder := tmp_path / "models").mkdir()
    source, out = save(folder / "source", CONFIG, random_tensors(CONFIG)), folder / "out"
    export_checkpoint(source, tmp_path / "expected", "nvfp4-rl")
    victim = Victim(tmp_path, place, cli.main, ["export", str(source), str(out), "--recipe", "nvfp4-rl"])
    assert victim.stop(how) == code and "Traceback" not in victim.log.read_text()
    assert {path.name for path in folder.iterdir()} == {"source", *[".out.partial"] * (how == "kill")}
    export_checkpoint(source, out, "nvfp4-rl")
    assert sorted(folder.iterdir()) == [out, source]
    assert_same(as_bytes(tensors_in(out)), as_bytes(tensors_in(tmp_path / "expected")))


def sync_once(url, transport, folder):
    try:
        with layout():
            chunks = megatron_model(CONFIG)
            engine = SGLangEngine(url, transport=transport, folder=folder, check="none")
            with WeightSync(chunks, apply_recipe(chunks, "nvfp4-rl", quiet=True), [engine], CONFIG) as sync:
                sync.update()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


@pytest.mark.parametrize(
    ("how", "code", "route"),
    [
        ("ctrl-c", INTERRUPTED, "update_weights_from_tensor"),
        ("kill", KILLED, "update_weights_from_tensor"),
        pytest.param("ctrl-c", INTERRUPTED, "weights_checker", marks=pytest.mark.slow),
    ],
)
def test_a_sync_to_a_hung_server_ends_and_the_next_one_heals_it(tmp_path, how, code, route):
    with stand_in_server(CONFIG, "nvfp4-rl") as server:
        server.hangs_at = route
        victim = Victim(tmp_path, None, sync_once, server.url, "tensors", None)
        assert victim.stop(how, server.hung.is_set) == code
        assert (server.paused, server.version) == (route != "weights_checker", None)
        server.released.set()
        sync_once(server.url, "tensors", None)
        assert (server.paused, server.updating, server.version) == (False, False, 1)


@pytest.mark.parametrize(("how", "code"), [("ctrl-c", INTERRUPTED), ("kill", KILLED)])
def test_a_sync_by_disk_leaves_no_half_checkpoint_for_good(tmp_path, how, code):
    folder = tmp_path / "weights"
    with stand_in_server(CONFIG, "nvfp4-rl") as server:
        victim = Victim(tmp_path, "commit", sync_once, server.url, "disk", folder)
        until(victim.held.exists)
        sync_once(server.url, "disk", folder)
        assert len(list(folder.glob(".*.partial"))) == 1, "another sync's live work must stay"
        assert victim.stop(how) == code
        sync_once(server.url, "disk", folder)
        assert (server.paused, server.version) == (False, 1)
    assert all((path / "config.json").exists() for path in folder.iterdir())


@pytest.mark.parametrize(("setup", "running"), [("", b"doctor"), ("sleep 3000", b"sleep")])
def test_a_local_job_ends_with_its_launch_command(tmp_path, setup, running):
    (cluster := tmp_path / "cluster.yaml").write_text(
        json.dumps({"extends": "local", "trainer": {"setup": setup}})
    )
    command = ["launch", "tiny", "--cluster", cluster, "--out", tmp_path / "job"]
    with subprocess.Popen([sys.executable, "-m", "megatron_nvfp4", *command]) as launch:
        until(lambda: launch.poll() or any(running in command_of(pid) for pid in descendants(launch.pid)))
        assert launch.poll() is None
        with leaving_no_process(launch.pid):
            launch.kill()
