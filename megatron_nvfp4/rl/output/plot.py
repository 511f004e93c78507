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
_MORE_PANELS = {
    "entropy": "Entropy, nats",
    "response_length": "Mean response length, tokens",
    "truncated_share": "Truncated share",
}


def plot_metrics(metrics: list[dict[str, Any]], title: str) -> bytes:
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    steps = [line["step"] for line in metrics]
    for axes, (key, label) in zip(figure.subplots(2, 3).flat, (PANELS | _MORE_PANELS).items(), strict=True):
        axes.plot(steps, [math.nan if line.get(key) is None else line[key] for line in metrics], marker=".")
        evaluated = [(0, line[f"eval_start_{key}"]) for line in metrics if f"eval_start_{key}" in line]
        evaluated += [(line["step"], line[f"eval_{key}"]) for line in metrics if f"eval_{key}" in line]
        if evaluated:
            axes.plot(*zip(*evaluated, strict=True), marker="o", label="Held out")
            axes.legend()
        axes.axhline(0, color="grey", linewidth=0.5)
        axes.set(title=label, xlabel="RL step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    return as_png(figure)
