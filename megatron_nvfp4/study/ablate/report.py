"""An ablation's report: a table, a plot and the JSON behind both."""

import json
from pathlib import Path
from typing import Any

from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.study.ablate.plot import plot_curves
from megatron_nvfp4.study.ablate.stored import BACKWARD_MODES

_METHOD = """\
- Final reward: the mean over the last fifth of a run's steps; its mean and standard deviation over the
  seeds that did not diverge.
- To BF16: the difference between runs of the same seed, with its standard error. `within` means that the
  mean lies between BF16's lowest and highest seed.
- {spike_rule}
- Gradient norm, gap and KL are means over all steps. Gap and KL compare trainer and sampler.
- Angles: between the recipe's policy gradient and BF16's, at the start, on one batch sampled in BF16. The
  first is with the dequantized backward, the second with the high-precision one. Backward says which trained.
- The plot shows the mean and the range over seeds, with BF16's in grey.
"""


def write_report(folder: Path, report: dict[str, Any]) -> None:
    write_atomically(folder / "report.json", json.dumps(report, indent=2))
    write_atomically(folder / "report.png", plot_curves(report))
    cells = table(report)
    header, *rows = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells]
    page = [
        f"# Ablation\n\n{_set_up(report)}\n",
        *(header, "|---" * len(cells[0]) + "|", *rows),
        "\n![Reward, gradient norm and logprob gap for each recipe](report.png)\n",
        _METHOD.format(spike_rule=report["spike_rule"]),
    ]
    write_atomically(folder / "report.md", "\n".join(page))


def table(report: dict[str, Any]) -> list[list[str]]:
    rows = [
        [
            "Recipe",
            "Runs",
            "Final reward",
            "To BF16",
            "Spikes",
            "Gradient norm",
            "Gap",
            "KL",
            "Angles",
            "Backward",
        ]
    ]
    for name, figures in report["recipes"].items():
        final = figures["final_reward"]
        difference = _with_error(figures.get("difference"), figures.get("difference_error"), "+.3f")
        rows.append(
            [
                name,
                str(figures["runs"])
                + (f" ({len(figures['diverged'])} diverged)" if figures["diverged"] else ""),
                _with_error(final["mean"], final["deviation"], ".3f"),
                ", ".join(filter(None, [difference, figures.get("against_bf16")])),
                str(figures["spikes"]),
                _number(figures["grad_norm"], ".3g"),
                _number(figures["logprob_gap"], ".2g"),
                _number(figures["kl"], ".1e"),
                " / ".join(
                    _number(figures["gradient_angle_degrees"][mode], ".1f", "°") for mode in BACKWARD_MODES
                ).strip(" /"),
                ", ".join(figures["backward"]),
            ]
        )
    return rows


def _set_up(report: dict[str, Any]) -> str:
    settings = report["settings"]
    changed = "".join(f", {key} = {value}" for key, value in settings["model_overrides"].items())
    task = f"`{settings['prompts']}`" if settings["prompts"] else "the sorting task"
    devices = " and ".join(sorted({figures["device"] for figures in report["recipes"].values()}))
    return (
        f"`{settings['model']}`{changed}: {report['layers']} layers and {report['parameters']:,} parameters. "
        f"{report['steps']} steps on {task}, with {len(report['seeds'])} seeds. Device: {devices}. "
        "`report.json` has every setting."
    )


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "" if value is None else f"{value:{form}}{unit}"


def _with_error(value: float | None, error: float | None, form: str) -> str:
    return _number(value, form) + ("" if error is None else f" ± {error:.3f}")
