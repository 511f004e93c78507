"""A trainer with its optimizer on the host takes turns with a server on one GPU, in bitwise mode."""

import json

from megatron_nvfp4.sync import export_checkpoint
from tests.gpu.jobs import Training, places, start_server
from tests.gpu.test_h100_job import RECIPE, SIZES, estimate_and_peaks, run_config
from tests.support.models import config_of, save_model_of


def test_a_kill_loses_nothing_the_gap_stays_zero_and_each_phase_has_its_memory(device, has_te, tmp_path):
    sizes = SIZES[device] | {"num_hidden_layers": 3, "initializer_range": 0.02}
    model = save_model_of(tmp_path / "model", config_of("qwen3_moe", **sizes))
    export_checkpoint(model, tmp_path / "export", RECIPE)
    place, out = places(device, 1), tmp_path / "run"
    with start_server(
        device, place, tmp_path / "export", RECIPE, "--enable-memory-saver", bitwise=True
    ) as server:
        config = run_config(device, model, server.url) | {"parallel": {}, "bitwise": True}
        config["engine"]["colocate"] = config["optimizer"]["offload"] = True
        config |= {"steps": 4, "checkpoints": {"every": 1}}
        saved, earlier = out / "checkpoints" / "latest_checkpointed_iteration.txt", ""
        for step, phase in enumerate(("sampling", "training"), 1):
            death = json.dumps([phase, str(saved), step])
            with Training(place, config, out, "--resume", RANK_KILLED=death) as killed:
                if step == 1:
                    server.wait()
                assert killed.wait() and "SIGKILL" in killed.output, killed.output[-8000:]
            kept = (out / "metrics.jsonl").read_text()
            assert kept.startswith(earlier) and kept.count("\n") == step
            earlier = kept
        with Training(place, config, out, "--resume") as last:
            steps = last.metrics()
    assert (out / "metrics.jsonl").read_text().startswith(earlier)
    for name in ("reward", "switch_seconds", "step_seconds"):
        print(name, *(f"{step[name]:.3g}" for step in steps))
    assert [(step["sync_check"], step["logprob_gap"]) for step in steps] == [("digest", 0.0)] * 4
    assert all(step["grad_norm"] > 0 and step["sync_bytes"] > 0 for step in steps)

    if device == "cuda":
        estimate, peaks = estimate_and_peaks(model, out, last.records(), has_te, ranks=1)
        assert abs(estimate.allocated / peaks["whole run"] - 1) < 0.1
        kept = estimate.while_servers_sample - estimate.transport
        assert abs(kept / peaks["while servers sample"] - 1) < 0.1
