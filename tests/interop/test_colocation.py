"""`train` takes turns with a real SGLang server on the CPU, whose cache is spoiled in every sleep."""

import json
from unittest.mock import patch

import pytest

from megatron_nvfp4 import RunError
from megatron_nvfp4.engines.control import SGLangControl
from megatron_nvfp4.engines.sglang.sampling import SGLangSampler
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from tests.interop.served import with_key
from tests.interop.sglang_server import KEY
from tests.interop.test_bitwise import start
from tests.support.runs import train
from tests.support.victim import KILLED, Victim

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]
BETWEEN = "updating a server", "waking", "falling asleep"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(
        tmp_path_factory.mktemp("colocated"), "qwen3_moe", "nvfp4-rl", "--enable-memory-saver"
    ) as started:
        yield started.wait()
        assert (
            "Resumed kv_cache" in started.log.read_text() and "with 0 tensors" not in started.log.read_text()
        )


def settings_for(server):
    engine = "engine.kind=sglang", f"engine.urls={json.dumps([server.url])}", "engine.colocate=true"
    return f"model={server.log.parent / 'bf16'}", *engine, "bitwise=true", "optimizer.lr=1e-2", "steps=3"


def resume(out, *settings):
    return train(out, *settings, resume=True)


def assert_whole(steps):
    assert [(line["step"], line["sync_check"], line["logprob_gap"]) for line in steps] == [
        (step, "digest", 0.0) for step in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    "place", ["training", "sampling", *(pytest.param(place, marks=pytest.mark.slow) for place in BETWEEN)]
)
def test_a_run_that_is_killed_in_any_phase_goes_on_from_its_last_step(server, tmp_path, place):
    out, settings = tmp_path / "run", (*settings_for(server), "checkpoints.every=1")
    marker = out / "checkpoints" / "latest_checkpointed_iteration.txt"
    assert Victim(tmp_path, place, with_key, resume, out, *settings, due=marker).stop("kill") == KILLED
    first = (out / "metrics.jsonl").read_text()
    assert_whole(with_key(resume, out, *settings))
    assert first.count("\n") == 1 and (out / "metrics.jsonl").read_text().startswith(first)


def test_after_an_error_in_the_server_s_turn_the_trainer_takes_the_gpu_back_to_save(
    server, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    events, out = [], tmp_path / "run"

    def noting(owner, name, note):
        original = getattr(owner, name)
        return patch.object(owner, name, lambda self, *a, **k: note(self) or original(self, *a, **k))

    def fail_the_second_time(_):
        if events.count("wake") == 2:
            raise RunError("No samples.")

    def note_gradients(trainer):
        events.append(all(buffer.untyped_storage().size() for buffer in trainer.gradients))

    with (
        noting(SGLangControl, "wake", lambda _: events.append("wake")),
        noting(SGLangControl, "sleep", lambda _: events.append("sleep")),
        noting(SGLangSampler, "generate", fail_the_second_time),
        noting(Trainer, "is_sound", note_gradients),
        pytest.raises(RunError, match="Step 1 is saved"),
    ):
        resume(out, *settings_for(server))
    assert events[-3:] == ["wake", "sleep", True]
    assert_whole(resume(out, *settings_for(server)))
