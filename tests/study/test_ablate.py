import json
import os
import signal
import weakref
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.cli import main
from megatron_nvfp4.rl import loop
from megatron_nvfp4.rl.learner import grpo
from megatron_nvfp4.rl.learner.optimizer import Trainer
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.study.ablate.design import PUBLISHED_DESIGN, design_ablation
from megatron_nvfp4.study.ablate.running import run_ablation
from megatron_nvfp4.study.ablate.stored import GradientAngles
from megatron_nvfp4.study.ablate.summary import SpikeRule, summarize
from megatron_nvfp4.sync import export_checkpoint
from tests.support.ranks import run_on_ranks
from tests.support.runs import SHORT, metrics_in

SETTINGS = [*SHORT, "optimizer.lr=5e-3", "checkpoints.save=false", "model_overrides.num_hidden_layers=2"]


def design(out, *settings, recipes=("nvfp4-rl",), seeds=2):
    return design_ablation(load_run_config(None, [*SETTINGS, *settings]), recipes, seeds, out)


def ablate(out, *settings, **options):
    return run_ablation(design(out, *settings, **options), SpikeRule())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Also watches each model's first weights and gradient, and whether earlier models are gone."""
    out, seen, alive = tmp_path_factory.mktemp("ablation"), [], []
    backward = Trainer.backward

    def spy(self, *args):
        parameters = list(self.chunks[0].parameters())
        if not alive or alive[-1]() is not parameters[0]:
            others = sum(parameter() is not None for parameter in alive)
            alive.append(weakref.ref(parameters[0]))
            losses = backward(self, *args)
            weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
            seen.append((others, weights, torch.cat(self.gradients).double()))
            return losses
        return backward(self, *args)

    with patch.object(Trainer, "backward", spy):
        return out, ablate(out), seen


@pytest.mark.long
def test_every_run_starts_from_the_same_weights_and_frees_them(whole):
    _, _, seen = whole
    assert len(seen) == 1 + 3 + 4  # the reference; BF16 again, and two backward modes; the runs
    assert all(torch.equal(weights, seen[0][1]) for _, weights, _ in seen)
    assert [others for others, _, _ in seen] == [0] * 8


@pytest.mark.long
def test_the_start_can_be_exported(whole, tmp_path):
    out, _, seen = whole
    export_checkpoint(out / "start", tmp_path / "export", "bf16")
    tensors = [
        tensor for path in tmp_path.glob("export/*.safetensors") for tensor in load_file(path).values()
    ]
    assert torch.equal(torch.cat([one.flatten() for one in tensors]).sort().values, seen[0][1].sort().values)


@pytest.mark.long
def test_the_angle_is_that_between_the_two_gradients(whole):
    _, report, seen = whole
    expected = [torch.cosine_similarity(seen[0][2], one[2], 0).acos().rad2deg().item() for one in seen[2:4]]
    bf16, nvfp4 = (figures["gradient_angle_degrees"] for figures in report["recipes"].values())
    assert bf16 == {"dequantized": 0, "high_precision": 0}
    assert [nvfp4["dequantized"], nvfp4["high_precision"]] == pytest.approx(expected, rel=1e-3)
    assert min(expected) > 1
    assert expected[0] != pytest.approx(expected[1], rel=1e-2)


@pytest.mark.long
def test_the_report_holds_the_runs_figures(whole):
    out, report, _ = whole
    runs = [metrics_in(out / "recipes" / "nvfp4-rl" / f"seed-{seed}") for seed in (0, 1)]
    figures = report["recipes"]["nvfp4-rl"]
    assert runs[0] != runs[1]
    assert figures["final_rewards"] == {"0": runs[0][-1]["reward"], "1": runs[1][-1]["reward"]}
    assert figures["curves"]["grad_norm"][1]["highest"] == max(run[1]["grad_norm"] for run in runs)
    assert json.loads((out / "report.json").read_text()) == report
    assert f"| nvfp4-rl | 2 | {figures['final_reward']['mean']:.3f} ± " in (out / "report.md").read_text()
    assert (out / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_command_on_a_finished_folder_only_reports(whole, capsys):
    out, report, _ = whole
    overrides = [word for setting in SETTINGS for word in ("--set", setting)]
    with patch.object(Trainer, "backward", side_effect=AssertionError), pytest.raises(SystemExit, match="0"):
        main(["ablate", "--out", str(out), "--recipe", "nvfp4-rl", "--seeds", "2", "--json", *overrides])
    assert json.loads(capsys.readouterr().out) == report


@pytest.mark.parametrize("step_number", [1, 2], ids=["within a run", "in a run's last step"])
@pytest.mark.long
def test_a_stopped_ablation_reports_what_ended_and_goes_on(tmp_path, whole, step_number):
    step = loop.Loop.step

    def step_and_signal(self):
        if self.run.plan.recipe.name == "nvfp4-rl" and self.progress.steps + 1 == step_number:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self)

    with patch.object(loop.Loop, "step", step_and_signal), pytest.raises(RunError, match="same command"):
        ablate(tmp_path)
    partial = json.loads((tmp_path / "report.json").read_text())["recipes"]
    assert (partial["bf16"]["runs"], partial["nvfp4-rl"]["runs"]) == (1, step_number - 1)
    assert ablate(tmp_path) == whole[1]


@pytest.mark.long
def test_a_diverged_run_is_a_result(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "token_losses", lambda logprobs, **_: logprobs * torch.nan)
    figures = ablate(tmp_path, "optimizer.max_skipped_steps=1", seeds=1)["recipes"]["nvfp4-rl"]
    assert (figures["diverged"], figures["spikes"], figures["final_reward"]["mean"]) == ([0], 1, None)
    assert figures["against_bf16"] == "diverged"
    assert "1 (1 diverged)" in (tmp_path / "report.md").read_text()


@pytest.mark.long
def test_two_ranks_measure_the_same_angle(tmp_path, whole):
    report = run_on_ranks(2, ablate, tmp_path, "parallel.expert=2")[0]
    angles = [one["recipes"]["nvfp4-rl"]["gradient_angle_degrees"] for one in (report, whole[1])]
    assert angles[0] == pytest.approx(angles[1], rel=0.05)
    assert report["recipes"]["nvfp4-rl"]["runs"] == 2


@pytest.mark.long
def test_what_has_run_cannot_change(whole, tmp_path):
    out = whole[0]
    more = design(out, "checkpoints.keep=9", recipes=["mxfp8"], seeds=1)
    assert ([arm.name for arm in more.arms], len(more.seeds)) == (["bf16", "nvfp4-rl", "mxfp8"], 2)
    assert len(design(tmp_path, recipes=()).arms) == len(PUBLISHED_DESIGN)
    assert whole[1]["settings"]["model"] == "configs/models/tiny.json"
    with pytest.raises(InputError, match=r"optimizer\.lr=0\.005, not 0\.1"):
        design(out, "optimizer.lr=0.1")
    (other := tmp_path / "other.yaml").write_text("extends: mxfp8\nname: nvfp4-rl\n")
    with pytest.raises(InputError, match="another recipe named 'nvfp4-rl'"):
        design(out, recipes=[str(other)])
    with pytest.raises(InputError, match="not empty"):
        design(tmp_path)
    (tmp_path / "ablation.json").write_text('{"version": 1}')
    with pytest.raises(InputError, match="settings"):
        design(tmp_path)


def lines(*norms):
    return [{"step": 1, "grad_norm": norm, "skipped_updates": int(norm is None)} for norm in norms]


@pytest.mark.parametrize(
    ("norms", "spikes"),
    [
        ([1, 1, 1, 1, 1, 3, 3.1], 1),
        ([1, 1, 1, 1, 9], 0),
        ([1, 1, 1, 1, 1, *[0] * 10, 2], 0),
        ([None, 1, None], 2),
        ([*[9] * 20, *[1] * 6, 4], 1),
    ],
)
def test_the_spike_rule(norms, spikes):
    assert SpikeRule().count(lines(*norms)) == spikes


@pytest.mark.parametrize(
    ("finals", "verdict", "difference", "error"),
    [
        ([0.3, 0.6], "below", -0.15, 0.05),
        ([0.6, 0.6], "within", 0, 0.1),
        ([0.7, 0.9], "above", 0.2, 0),
        ([0.5, 0.7], "nothing learnt", 0, 0),
    ],
)
def test_the_comparison_with_bf16(tmp_path, finals, verdict, difference, error):
    planned = design(tmp_path, "steps=1")
    for arm, rewards in zip(planned.arms, ([0.5, 0.7], finals), strict=True):
        for seed, reward in enumerate(rewards):
            arm.run_folder(seed).path.mkdir(parents=True)
            arm.run_folder(seed).log(
                lines(1)[0]
                | {
                    "reward": reward,
                    "logprob_gap": 0,
                    "kl": 0,
                    "groups_with_signal": verdict != "nothing learnt",
                }
            )
        GradientAngles(device="CPU", degrees={}).write(arm.gradient_file)
    figures = summarize(planned, SpikeRule())["recipes"]["nvfp4-rl"]
    assert figures["against_bf16"] == verdict
    assert (figures["difference"], figures["difference_error"]) == pytest.approx((difference, error))


@pytest.mark.parametrize(("written", "used"), [("auto", False), ("true", True)])
def test_bitwise_mode_must_be_asked_for(tmp_path, written, used):
    assert design(tmp_path, f"bitwise={written}").config.bitwise is used
