"""The picture of a probe."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from megatron_nvfp4.files.figures import as_png

_OF_RECIPES = {"kl": "KL from BF16", "mismatch_kl": "KL between sampler and trainer"}
_MARKERS = "os^vDx+"


def plot_report(report: dict[str, Any]) -> bytes:
    recipes = report["recipes"]
    of_layers = {
        "kl": f"KL of one layer alone, {report['layer_kl']}",
        "weight_error": "Relative weight error",
        "share_of_four": "Weight blocks choosing 4",
    }
    bars_height = 0.8 + 0.25 * len(recipes)
    figure = Figure(figsize=(11, 3.5 + bars_height), layout="constrained")
    sample = f"{report['windows']} windows of {report['window_tokens']} tokens"
    figure.suptitle(f"{Path(report['model']).name or report['model']}, {sample}", parse_math=False)
    top, bottom = figure.subfigures(2, height_ratios=(bars_height, 3), squeeze=False)[:, 0]
    colors = [f"C{index}" for index in range(len(recipes))]

    for axes, (key, title) in zip(
        top.subplots(1, 2, sharex=True, sharey=True), _OF_RECIPES.items(), strict=True
    ):
        bars = axes.barh(range(len(recipes)), [found[key] for found in recipes.values()], color=colors)
        axes.bar_label(bars, fmt="%.2g", padding=3)
        axes.set_yticks(range(len(recipes)), list(recipes), parse_math=False)
        axes.set(title=f"{title}, nats a token", xmargin=0.12, ylim=(len(recipes) - 0.4, -0.6))

    for axes, (key, title) in zip(bottom.subplots(1, 3, sharex=True), of_layers.items(), strict=True):
        for index, found in enumerate(recipes.values()):
            # A layer in BF16 leaves a gap.
            values = [layer[key] or math.nan for layer in found["layers"]]
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot(values, color=colors[index], marker=marker, markersize=4, fillstyle="none", linewidth=1)
        axes.set(title=title, xlabel="Layer", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if key != "kl":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    return as_png(figure, dpi=100)
