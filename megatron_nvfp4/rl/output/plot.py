"""The picture of a run."""

import math
from typing import Any

from matplotlib.figure import Figure

from megatron_nvfp4.files.figures import as_png

PANELS = {
    "reward": "Mean reward",
    "grad_norm": "Gradient norm",
    "logprob_gap": "Logprob gap, trainer to sampler",
}


def plot_metrics(metrics: list[dict[str, Any]], title: str) -> bytes:
    figure = Figure(figsize=(10, 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    steps = [line["step"] for line in metrics]
    for axes, (key, label) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.plot(steps, [math.nan if line[key] is None else line[key] for line in metrics], marker=".")
        if key == "reward" and (evaluated := [line for line in metrics if "eval_reward" in line]):
            points = zip(*((line["step"], line["eval_reward"]) for line in evaluated), strict=True)
            axes.plot(*points, marker="o", label="Held out")
            axes.legend()
        axes.set(title=label, xlabel="RL step", ylim=(min(0, axes.get_ylim()[0]), None))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    return as_png(figure)
