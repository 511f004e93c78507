"""With `bitwise`, the trainer's logprob of every sampled token is the built-in sampler's."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.numerics.bitwise import dense
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.rl.setup.preflight import prepare_run
from megatron_nvfp4.sampler import bitwise
from megatron_nvfp4.targets import limits
from megatron_nvfp4.trainer.quantize import backends
from tests.hosts.test_hosts import run
from tests.support.models import config_of
from tests.support.ranks import run_on_ranks
from tests.support.runs import metrics_in, prepare, train

long = pytest.mark.long
# A run takes the GPU where there is one.
everywhere = pytest.mark.gpu if torch.cuda.is_available() else lambda test: test


def settings(folder, family, *more, **changes):
    """Biases start at zero, so it takes a second step. Many tokens stop a sample, so lengths vary."""
    (folder / "config.json").write_text(json.dumps(config_of(family, **changes)))
    fixed = "bitwise=true optimizer.lr=1e-2 rollout.temperature=0.7 rollout.max_new_tokens=12"
    batches = "optimizer.micro_batch_size=2 rollout.batch_size=11 checkpoints.save=false"
    return [f"model={folder / 'config.json'}", *fixed.split(), *batches.split(), *more]


def assert_exact(metrics):
    assert len(metrics) >= 2
    assert all((line["logprob_gap"], line["kl"]) == (0.0, 0.0) and line["grad_norm"] for line in metrics)


@everywhere
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen2_moe", "nvfp4-rl"),
        pytest.param("qwen3_moe", "nvfp4-rl", marks=long),
        pytest.param("qwen3_moe", "nvfp4-rl-kv4", marks=long),
        pytest.param("glm4_moe", "nvfp4-rl-kv8", marks=long),
        pytest.param("granitemoe", "nvfp4-rl", marks=long),
        pytest.param("qwen3_moe", "nvfp4-w4a16", marks=long),
        pytest.param("qwen2_moe", "mxfp8", marks=long),
        pytest.param("granitemoe", "bf16", marks=long),
        pytest.param("mixtral", "nvfp4-rl", marks=long),
        pytest.param("glm4_moe", "nvfp4-rl", marks=long),
        pytest.param("deepseek_v2", "mxfp8", marks=long),
        pytest.param("deepseek_v3", "nvfp4-rl", marks=long),
        pytest.param("qwen3_next", "nvfp4-rl", marks=long),
        pytest.param("qwen3_5_moe_text", "nvfp4-rl", marks=long),
    ],
)
def test_no_token_differs(tmp_path, family, recipe):
    assert_exact(train(tmp_path / "run", *settings(tmp_path, family, f"recipe={recipe}")))


@long
def test_kimi_is_read_as_deepseek(tmp_path):
    assert_exact(train(tmp_path / "run", *settings(tmp_path, "deepseek_v3", model_type="kimi_k2")))


@long
@everywhere
def test_with_replay_recomputation_several_updates_and_stale_batches(tmp_path):
    more = (
        "rollout.replay_routing=true recompute=true optimizer.updates_per_step=2 asynchronous.max_staleness=1"
    )
    first, second = train(tmp_path / "run", *settings(tmp_path, "qwen3_moe", *more.split()))
    assert first["logprob_gap"] == second["quantization_gap"] == 0 < second["staleness_gap"]


@long
@pytest.mark.parametrize("layout", ["data", "expert", "pipeline", "tensor", "context", "expert_tensor"])
def test_on_two_ranks(tmp_path, layout):
    more = [] if layout == "data" else [f"parallel.{layout}=2"]
    assert_exact(run_on_ranks(2, train, tmp_path / "run", *settings(tmp_path, "qwen2_moe", *more))[0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor", "context"])
def test_gated_delta_layers_on_two_ranks(tmp_path, layout):
    more = f"parallel.{layout}=2", "recompute=true", "optimizer.distributed=true"
    assert_exact(run_on_ranks(2, train, tmp_path / "run", *settings(tmp_path, "qwen3_next", *more))[0])


@long
def test_a_quantized_cache_over_context_ranks(tmp_path):
    more = "recipe=nvfp4-rl-kv4", "parallel.context=2", "recompute=true"
    assert_exact(run_on_ranks(2, train, tmp_path / "run", *settings(tmp_path, "qwen2_moe", *more))[0])


@pytest.mark.long
def test_one_more_rounding_in_the_sampler_brings_the_gap_back_and_stops_the_run(tmp_path, monkeypatch):
    def rounds_before_the_bias(module, x):
        return dense.linear(x, module.weight) + (0 if module.bias is None else module.bias)

    monkeypatch.setattr(bitwise, "_linear", rounds_before_the_bias)
    with pytest.raises(RunError, match="Step 2: bitwise is set, but"):
        train(tmp_path / "run", *settings(tmp_path, "qwen2_moe", "steps=3"))
    assert [line["logprob_gap"] > 0 for line in metrics_in(tmp_path / "run")] == [False, True]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("recipe=nvfp4-rl-no-per-token", "per-tensor activation scales"),
        ("backend=te", "the te back end"),
        ("bitwise=maybe", "Choose from: true, false, auto"),
    ],
)
def test_what_cannot_be_equal_is_refused_before_any_model_is_built(tmp_path, monkeypatch, setting, message):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, "bitwise=true", setting)


@pytest.mark.parametrize("name", ["tiny", "granite-cpu", "qwen3-30b-a3b-h100"])
def test_auto_is_the_default(name):
    assert load_run_config(name).bitwise == "auto"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("recipe=nvfp4-rl-no-per-token", "per-tensor activation scales"),
        ("backend=te", "the te back end"),
    ],
)
def test_auto_is_off_for_a_setting_that_is_not_covered(tmp_path, monkeypatch, settings, reason):
    monkeypatch.setenv("WORLD_SIZE", "2")
    run = prepare(tmp_path, "bitwise=auto", *settings.split())
    assert run.config.bitwise is run.bitwise is False and reason in run.why_not_bitwise


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v32", {}, "the family deepseek_v32"),
        (
            "qwen3_moe",
            {"rope_parameters": {"rope_type": "proportional", "factor": 2.0}},
            "rotary",
        ),
    ],
)
def test_auto_is_off_for_a_model_that_is_not_covered(tmp_path, family, changes, reason):
    run = prepare(tmp_path / "run", *settings(tmp_path, family, "bitwise=auto", **changes))
    assert not run.bitwise and reason in run.why_not_bitwise


def test_auto_leaves_blackwell_its_te_back_end(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    monkeypatch.setenv("MEGATRON_NVFP4_BACKEND", "te")
    assert "te back end" in prepare(tmp_path, "bitwise=auto").why_not_bitwise


@long
@pytest.mark.parametrize("first", ["AUTO", "false"])
def test_auto_resumes_a_run_as_it_began(tmp_path, monkeypatch, first):
    train(tmp_path, f"bitwise={first}", "steps=1")
    metrics = train(tmp_path, "bitwise=auto", "rollout.max_new_tokens=16", resume=True)
    assert (metrics[1]["logprob_gap"] == 0) == (first == "AUTO")
    monkeypatch.setenv("WORLD_SIZE", "2")
    stored = load_run_config(tmp_path / "run.yaml", ["parallel.tensor=2"])
    assert prepare_run(stored, tmp_path, resume=True).bitwise == (first == "AUTO")
    if first == "AUTO":
        stored = load_run_config(tmp_path / "run.yaml", ["backend=te"])
        with pytest.raises(InputError, match=r"saved in bitwise mode.*bitwise=false"):
            prepare_run(stored, tmp_path, resume=True)


@long
def test_a_run_that_was_saved_before_its_family_was_covered_resumes_without_the_mode(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(limits, "BITWISE_FAMILIES", ("qwen3_moe",))
        train(
            tmp_path / "run",
            *(auto := settings(tmp_path, "qwen3_next", "bitwise=auto", "checkpoints.save=true")),
            "steps=1",
        )
    assert [line["logprob_gap"] > 0 for line in train(tmp_path / "run", *auto, resume=True)] == [True, True]


@long
def test_a_script_under_run_takes_the_option():
    [(_, ordinary, _)] = run("nvfp4-rl")
    [(code, losses, output)] = run("nvfp4-rl", options=["--bitwise"])
    assert code == 0, output
    assert losses != ordinary and losses[0] == pytest.approx(ordinary[0], rel=0.01)
    assert losses[-1] < losses[0] - 0.5
    [(code, losses, output)] = run("nvfp4-rl", "--hidden-dropout", 0.1, options=["--bitwise"])
    assert (code, losses) == (2, []) and "Bitwise mode does not cover config.hidden_dropout" in output
