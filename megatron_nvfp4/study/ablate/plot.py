"""Each recipe's curves, with their range over seeds, in front of BF16's."""

import math
import textwrap
from typing import Any

from matplotlib.figure import Figure

from megatron_nvfp4.files.figures import as_png
from megatron_nvfp4.rl.output.plot import PANELS


def plot_curves(report: dict[str, Any]) -> bytes:
    recipes = report["recipes"]
    figure = Figure(figsize=(1 + 1.55 * max(len(recipes), 4), 5.6), layout="constrained")
    grid = figure.subplots(len(PANELS), len(recipes), sharex=True, sharey="row", squeeze=False)
    reference = next(iter(recipes.values()))
    for column, (name, figures) in enumerate(recipes.items()):
        grid[0, column].set_title(textwrap.fill(name, 18), fontsize=9, parse_math=False)
        grid[-1, column].set_xlabel("RL step")
        for axes, curve in zip(grid[:, column], PANELS, strict=True):
            _band(axes, reference["curves"][curve], "0.45")
            if figures is not reference:
                _band(axes, figures["curves"][curve], "C0")
            axes.grid(alpha=0.3)
    for axes, title in zip(grid[:, 0], PANELS.values(), strict=True):
        axes.set_ylabel(title.partition(",")[0])
    return as_png(figure, dpi=90)


def _band(axes: Any, curve: list[dict[str, float | None]], color: str) -> None:
    steps = range(1, len(curve) + 1)
    mean, lowest, highest = (
        [math.nan if point[name] is None else point[name] for point in curve]
        for name in ("mean", "lowest", "highest")
    )
    axes.fill_between(steps, lowest, highest, color=color, alpha=0.25, linewidth=0)
    axes.plot(steps, mean, color=color, linewidth=1)
