"""`simulate` against real asynchronous runs of `train`, each predicted from one run on another schedule.

    python -m benchmarks.simulate_check

Needs two idle CPU cores, one for each side: the built-in sampler is a thread of the trainer's process.
The schedules take turns over several rounds, since a machine's speed drifts. Exits with 1 if a prediction
from the synchronous run is off by more than 20%. One from an overlapped run also knows how much the two
sides slow each other down.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from megatron_nvfp4.cli import main as command_line

TOLERANCE = 0.2
# Wide enough that the time goes to kernels, which release the GIL; sampling and training take about as long.
RUN = [
    "model_overrides={hidden_size: 512, moe_intermediate_size: 2048, num_hidden_layers: 2}",
    "rollout={prompts_per_step: 1, max_new_tokens: 24}",
    "sorting.warmup_steps=0",
    "bitwise=false",
    "checkpoints.save=false",
    "tracking.tensorboard=false",
]
# max_staleness, sync_interval, separate_mismatch
SCHEDULES = [(0, 1, False), (1, 1, False), (1, 1, True), (1, 2, True), (3, 3, True)]
CALIBRATIONS = SCHEDULES[:2]


def run_command(*arguments: str, settings: list[str]) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        try:
            command_line([*arguments, *(word for setting in settings for word in ("--set", setting))])
        except SystemExit as stop:
            if stop.code:
                raise SystemExit(log.getvalue()) from None
    return output.getvalue()


def setting(bound: int, interval: int, separate: bool) -> str:
    return (
        f"asynchronous={{max_staleness: {bound}, sync_interval: {interval}, separate_mismatch: {separate}}}"
    )


def predict(calibration: Path, schedule: tuple[int, int, bool]) -> dict:
    output = run_command(
        "simulate", "--times-from", str(calibration), "--json", settings=[setting(*schedule)]
    )
    return json.loads(output)["best"]


def measure(folder: Path, schedule: tuple[int, int, bool], steps: int) -> dict[str, float]:
    """Over whole sync intervals, without the first (which fills the queue) and the end (which drains it)."""
    bound, interval, _ = schedule
    timed = -(-steps // interval) * interval
    settings = [*RUN, setting(*schedule), f"steps={interval + timed + bound}"]
    run_command("train", "tiny", "--out", str(folder), settings=settings)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    keys = ("response_tokens", "step_seconds", "sample_seconds", "train_seconds")
    means = {key: sum(line[key] for line in lines[interval : interval + timed]) / timed for key in keys}
    return means | {"tokens_per_second": means["response_tokens"] / means["step_seconds"]}


def one_round(scratch: Path, steps: int) -> list[list[float]]:
    """For each schedule: sampling and training seconds, throughput, and each calibration's prediction."""
    folders = {schedule: scratch / str(number) for number, schedule in enumerate(SCHEDULES)}
    measured = {schedule: measure(folder, schedule, steps) for schedule, folder in folders.items()}
    return [
        [
            *(found[key] for key in ("sample_seconds", "train_seconds", "tokens_per_second")),
            *(predict(folders[calibration], schedule)["tokens_per_second"] for calibration in CALIBRATIONS),
        ]
        for schedule, found in measured.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each run")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # before torch is imported
    print(f"Load average at the start: {os.getloadavg()[0]:.1f}. Other work on the cores spoils the check.\n")
    with tempfile.TemporaryDirectory() as scratch:
        rounds = np.array(
            [one_round(Path(scratch, str(number)), options.steps) for number in range(options.rounds)]
        )
    means = rounds.mean(0)
    errors = means[:, 3:] / means[:, 2:3] - 1
    print("| Bound | Interval | Separate mismatch | Sampling, s | Training, s | Tokens/s ", end="")
    print("| Error, from the first row | From the second |\n|---:|---:|---|---:|---:|---:|---:|---:|")
    for schedule, (sampling, training, speed, *_), row in zip(SCHEDULES, means, errors, strict=True):
        cells = [*map(str, schedule), f"{sampling:.2f}", f"{training:.2f}", f"{speed:,.0f}"]
        print("|", " | ".join([*cells, *(f"{error:+.0%}" for error in row)]), "|")
    slowest, fastest = rounds[:, 0, 2].min(), rounds[:, 0, 2].max()
    print(f"\nThe synchronous run gave {slowest:,.0f} to {fastest:,.0f} tokens a second over the rounds.")
    worst = abs(errors[:, 0]).max()
    print(f"The worst error from the synchronous run is {worst:.1%}; the target is {TOLERANCE:.0%}.")
    sys.exit(int(worst > TOLERANCE))


if __name__ == "__main__":
    main()
