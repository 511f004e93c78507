"""A sweep as JSON, and as rows and sentences for people."""

from pathlib import Path
from typing import Any

from megatron_nvfp4.study.simulate.mismatch import Expected
from megatron_nvfp4.study.simulate.sweep import Estimate, Layout, Sweep

USED_IN_A_REPLAY = {"backward_cost", "drift_exponent"}
_METRIC_NAMES = {"kl": "KL", "gap": "Gap"}


def as_json(sweep: Sweep) -> dict[str, Any]:
    kept = {"asynchronous", "mismatch"} if sweep.is_replay else None
    return {
        "version": 1,
        "settings": sweep.simulation.model_dump(include=kept, exclude={"version", "assumptions"}),
        "assumptions": assumptions(sweep),
        "calibration": {
            "times_from": sweep.run and str(sweep.run.path),
            "scales": sweep.scales and sweep.scales._asdict(),
            "mismatch_from": {name: evidence.files for name, evidence in sweep.evidence.items()},
            "bitwise_runs": _bitwise_runs(sweep),
        },
        "best": sweep.best and _record(sweep.best),
        "estimates": [_record(estimate) for estimate in sweep.estimates],
        "do_not_fit": [
            {"recipe": recipe, **layout._asdict(), "reason": reason}
            for recipe, layout, reason in sweep.misfits
        ],
    }


def assumptions(sweep: Sweep) -> dict[str, dict[str, Any]]:
    used = USED_IN_A_REPLAY if sweep.is_replay else None
    return sweep.simulation.assumptions.model_dump(include=used, exclude_none=True)


def heading(sweep: Sweep) -> str:
    simulation, rollout = sweep.simulation, sweep.simulation.rollout
    if sweep.run and sweep.is_replay:
        return f"Estimates from the step times of {sweep.run.path}"
    model = Path(simulation.model)
    name = (
        (model.parent.name or model.name) if model.name == "config.json" else model.name.removesuffix(".json")
    )
    return (
        f"Estimates for {name} on {simulation.nodes} x {simulation.assumptions.gpus_per_node.value} "
        f"{Path(simulation.gpu).stem}: {rollout.samples_per_step:,} responses a step, of "
        f"{rollout.response_tokens:,.0f} tokens on average"
    )


def table(sweep: Sweep, most: int) -> list[list[str]]:
    mismatch = sweep.simulation.mismatch
    metric = _METRIC_NAMES[mismatch.metric]
    verdicts = {True: ", within", False: ", over", None: ""}
    header = ["Recipe", "Train + sample", "Bound", "Interval", "Tokens/s", "Step, s", "Trainer busy"]
    return [[*header, "Sampler busy", "Staleness", metric]] + [
        [
            found.recipe,
            str(found.layout or "the run's"),
            *map(str, found.schedule),
            _three_digits(found.steady.tokens_per_second),
            _three_digits(found.steady.step_seconds),
            f"{found.steady.train_seconds / found.steady.step_seconds:.0%}",
            f"{found.steady.sample_seconds / found.steady.step_seconds:.0%}",
            "-".join(map(str, sorted({min(found.steady.staleness), max(found.steady.staleness)}))),
            mismatch_text(found.mismatch) + verdicts[found.meets_threshold],
        ]
        for found in sweep.estimates[:most]
    ]


def remarks(sweep: Sweep, most: int) -> list[str]:
    mismatch, lines = sweep.simulation.mismatch, []
    if (hidden := len(sweep.estimates) - most) > 0:
        lines.append(f"{hidden:,} more rank lower; --top shows them.")
    lines += [f"Does not fit: {layout} under {name}: {why}." for name, layout, why in sweep.misfits[:most]]
    if (hidden := len(sweep.misfits) - most) > 0:
        lines.append(f"{hidden:,} more do not fit.")
    if sweep.run and sweep.scales:
        factors = ", ".join(f"{phase} x {scale:.2f}" for phase, scale in sweep.scales._asdict().items())
        lines.append(f"Times are scaled to match {sweep.run.path}: {factors}.")
    elif not sweep.run:
        lines.append(
            "Times rest on assumptions, some of them guesses: see --assumptions, or give --times-from."
        )
    bases = {found.mismatch.basis for found in sweep.estimates}
    if "unknown" in bases:
        lines.append(
            "Mismatch is unknown without a measurement: give --mismatch-from a probe's JSON or a run."
        )
    if "lower_bound" in bases:
        lines.append("What staleness adds to mismatch is unknown: give --mismatch-from an asynchronous run.")
    lines += [
        f"{file} ran in bitwise mode, so its mismatch holds only for a job in that mode. For any other, "
        "measure a run with bitwise=false."
        for file in _bitwise_runs(sweep)
    ]
    if sweep.best:
        lines.append(f"Best estimate: {describe(sweep.best)}.")
    elif sweep.estimates:
        metric = _METRIC_NAMES[mismatch.metric]
        lines.append(f"Nothing is known to meet the threshold: {metric} at most {mismatch.threshold:g}.")
    else:
        lines.append("Nothing fits in memory. Use more nodes, or larger GPUs.")
    return lines


def _bitwise_runs(sweep: Sweep) -> list[str]:
    return sorted({file for evidence in sweep.evidence.values() for file in evidence.bitwise_files})


def describe(estimate: Estimate) -> str:
    layout, (bound, interval) = estimate.layout, estimate.schedule
    if layout and layout.colocated:
        return f"{estimate.recipe}, colocated and synchronous"
    nodes = f"{layout.trainer_nodes} training and {layout.sampler_nodes} sampling nodes, " if layout else ""
    return f"{estimate.recipe}, {nodes}max_staleness {bound}, sync_interval {interval}"


def mismatch_text(mismatch: Expected) -> str:
    if mismatch.value is None:
        return "unknown"
    forms = {"measured": "{:.3g}", "extrapolated": "{:.3g} extrapolated", "lower_bound": "at least {:.3g}"}
    return forms[mismatch.basis].format(mismatch.value)


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _record(estimate: Estimate) -> dict[str, Any]:
    steady = estimate.steady
    return {
        "recipe": estimate.recipe,
        **(estimate.layout._asdict() if estimate.layout else dict.fromkeys(Layout._fields)),
        "engine_gpus": estimate.timings.engine_gpus,
        **estimate.schedule._asdict(),
        **vars(steady),
        "trainer_utilisation": steady.train_seconds / steady.step_seconds,
        "sampler_utilisation": steady.sample_seconds / steady.step_seconds,
        "mismatch": estimate.mismatch.value,
        "mismatch_basis": estimate.mismatch.basis,
        "meets_threshold": estimate.meets_threshold,
    }
