"""The picture of a sweep: throughput by split, and the staleness and timeline of the first in rank."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from megatron_nvfp4.files.figures import as_png
from megatron_nvfp4.study.simulate.report import describe, heading
from megatron_nvfp4.study.simulate.schedule import play, repeated
from megatron_nvfp4.study.simulate.sweep import Estimate, Sweep

_MOST_LINES = 8


def plot_sweep(sweep: Sweep) -> bytes:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle(heading(sweep), parse_math=False)
    panels = figure.subplot_mosaic("aaab;cccc", height_ratios=[3, 2])
    throughput, staleness, timeline = panels.values()
    (_draw_schedules if sweep.is_replay else _draw_splits)(throughput, sweep.estimates)
    throughput.set(title="Estimated throughput", ylabel="Response tokens a second", ylim=(0, None))
    first = sweep.estimates[0]
    staleness.bar(list(first.steady.staleness), list(first.steady.staleness.values()))
    staleness.set(title="Staleness, as below", xlabel="Steps", ylabel="Share of batches")
    staleness.set_xlim(-0.6, first.schedule.max_staleness + 0.6)
    staleness.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    staleness.yaxis.set_major_formatter(PercentFormatter(1))
    _draw_timeline(timeline, first)
    return as_png(figure, dpi=100)


def _draw_splits(axes: Axes, estimates: list[Estimate]) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for found in estimates:
        assert found.layout
        kind = "colocated" if found.layout.colocated else "bound {}, interval {}".format(*found.schedule)
        label = f"{found.recipe}, {kind}".replace("$", r"\$")
        lines.setdefault(label, []).append((found.layout.trainer_nodes, found.steady.tokens_per_second))
    for number, (label, points) in enumerate(list(lines.items())[:_MOST_LINES]):
        if label.endswith("colocated"):
            axes.axhline(points[0][1], linestyle="--", color=f"C{number}", label=label)
        else:
            axes.plot(*zip(*sorted(points), strict=True), marker=".", color=f"C{number}", label=label)
    axes.set_xlabel("Nodes that train; the others sample")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(fontsize="small", loc="lower center", ncols=3)
    axes.grid(alpha=0.3)


def _draw_schedules(axes: Axes, estimates: list[Estimate]) -> None:
    shown = estimates[:_MOST_LINES]
    labels = ["{}, {}".format(*found.schedule) for found in shown]
    axes.bar(labels, [found.steady.tokens_per_second for found in shown])
    axes.set_xlabel("Staleness bound, sync interval")


def _draw_timeline(axes: Axes, estimate: Estimate) -> None:
    steps = max(8, 2 * sum(estimate.schedule))
    timings = estimate.timings
    timeline = play(repeated(timings.batches, steps), timings.sync_seconds, estimate.schedule)
    for row, spans in enumerate((timeline.training, timeline.sampling)):
        for number, span in enumerate(spans):
            axes.barh(row, span.seconds, left=span.start, color=f"C{number % 10}", edgecolor="white")
    axes.broken_barh([(span.start, span.seconds) for span in timeline.syncs], (1.6, 0.8), color="black")
    axes.set_yticks(range(3), ["Trainer", "Sampler", "Sync"])
    axes.set_title(f"Estimated run of {steps} steps: {describe(estimate)}", parse_math=False)
    axes.set_xlabel("Seconds. A batch has the same colour on both sides")
