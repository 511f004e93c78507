"""The shape of the shipped H100 job at a small size: it learns, saves, resumes and exports."""

import json
from dataclasses import replace
from statistics import fmean
from string import ascii_letters

import torch
from transformers import AutoModelForCausalLM

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.memory import MemoryModel
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.workload import workload_of
from megatron_nvfp4.sync import export_checkpoint
from tests.gpu.jobs import Training, places, start_server
from tests.support.models import config_of, save_model_of

RECIPE = "nvfp4-rl"
SIZES = {
    "cpu": {"vocab_size": 256},
    "cuda": {
        "vocab_size": 1024,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
    },
}


def run_config(device, model, url):
    on_gpu = device == "cuda"
    return {
        "recipe": RECIPE,
        "model": model,
        "reward": "letters",
        "recompute": True,
        "steps": 20,
        "sorting": {"digits": 120 if on_gpu else 4},
        "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 8},
        "engine": {"kind": "sglang", "urls": [url], "check": "digest"},
        "optimizer": {
            "lr": 3e-5 if on_gpu else 3e-3,
            "micro_batch_tokens": 2100 if on_gpu else 220,
            "distributed": True,
        },
        "parallel": {"tensor": 2, "expert": 4},
        "checkpoints": {"every": 10},
        "tracking": {"tensorboard": False},
    }


def chance_of_a_letter(model):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([list(b"3141>ab")])).logits
    return logits[0, 4:].float().softmax(-1)[:, list(ascii_letters.encode())].sum(-1).mean().item()


def estimate_and_peaks(model, out, records, has_te, ranks=4):
    shapes, settings = describe_model(model), load_run_config(out / "run.yaml")
    workload = replace(workload_of(settings, len(shapes.layer_names), ranks), fused_adam=has_te)
    estimate = MemoryModel(plan_model(RECIPE, shapes), shapes).trainer(workload)
    peaks = {name: max(record["peaks"].get(name, 0) for record in records) for name in records[-1]["peaks"]}
    print(f"estimate {vars(estimate)}, measured {json.dumps(peaks)}")
    return estimate, peaks


def test_the_job_learns_saves_resumes_and_exports(device, has_te, tmp_path):
    sizes = SIZES[device] | {"num_hidden_layers": 3, "initializer_range": 0.02}
    model = save_model_of(tmp_path / "model", config_of("qwen3_moe", **sizes))
    export_checkpoint(model, tmp_path / "export", RECIPE)
    ranks, out = places(device, 6), tmp_path / "run"
    with start_server(device, ranks[4:], tmp_path / "export", RECIPE, bitwise=True) as server:
        config = run_config(device, model, server.url)
        with Training(ranks[:4], config, out, "--set", "steps=10") as first:
            server.wait()
            assert len(first.metrics()) == 10
        with Training(ranks[:4], config, out, "--resume", "--set", "steps=20") as second:
            steps = second.metrics()
    for name in ("reward", "logprob_gap", "sync_bytes", "step_seconds"):
        print(name, *(f"{step[name]:.3g}" for step in steps))

    assert "Resuming after step 10." in second.output
    assert [(step["step"], step["weight_version"], step["sync_check"]) for step in steps] == [
        (number, number, "digest") for number in range(1, 21)
    ]
    rewards = [step["reward"] for step in steps]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.15 and rewards[10] > rewards[0]
    assert all(step["logprob_gap"] == step["kl"] == 0 for step in steps)
    assert steps[-1]["sync_bytes"] < steps[0]["sync_bytes"], "no update was a delta"
    records = first.records() + second.records()
    assert [record["te"] for record in records] == [has_te] * 8

    export_checkpoint(out, tmp_path / "trained", RECIPE)
    export_checkpoint(out, tmp_path / "trained-bf16", "bf16")
    assert chance_of_a_letter(tmp_path / "trained-bf16") > chance_of_a_letter(model) + 0.1

    if device == "cuda":
        estimate, peaks = estimate_and_peaks(model, out, records, has_te)
        assert max(peaks["save_state adds"], peaks["load_state adds"]) < 0.02 * peaks["whole run"]
        assert abs(estimate.allocated / peaks["whole run"] - 1) < 0.1
