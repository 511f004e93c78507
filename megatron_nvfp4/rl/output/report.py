"""What a run tells of its steps: metrics, transcripts, notices and a summary at the end."""

from typing import Any

from megatron_nvfp4.files.writing import write_atomically
from megatron_nvfp4.rl.output.display import Display
from megatron_nvfp4.rl.output.outcomes import outcome_metrics, transcripts
from megatron_nvfp4.rl.output.plot import plot_metrics
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.output.step_lines import append_lines
from megatron_nvfp4.rl.output.trackers import Log
from megatron_nvfp4.rl.sampling import Outcome
from megatron_nvfp4.rl.setup.config import Tracking
from megatron_nvfp4.tasks.reward_pool import Failure
from megatron_nvfp4.tasks.tokenizers import Tokenizer
from megatron_nvfp4.trainer.ranks import on_first_rank

_PREFIXES = {"train": "", "evaluation": "eval_", "start": "eval_start_"}


class Report:
    def __init__(self, settings: Tracking, folder: RunFolder, tokenizer: Tokenizer, display: Display) -> None:
        self._settings, self._folder, self._tokenizer, self._display = settings, folder, tokenizer, display
        self._transcripts: list[dict[str, Any]] = []
        self.logs: list[Log] = [folder.log]

    def describe(self, outcomes: list[Outcome], step: int, kind: str) -> dict[str, Any]:
        """Their metrics. Keeps a few transcripts until the step is written."""
        count = self._settings.transcripts
        self._transcripts += transcripts(outcomes, count, self._tokenizer, step=step, kind=kind)
        if reasons := [outcome.score.reason for outcome in outcomes if isinstance(outcome.score, Failure)]:
            self._display.warn(
                f"Step {step}: left out {len(reasons)} of {len(outcomes)} samples. {reasons[0]}"
            )
        metrics = outcome_metrics(outcomes, _PREFIXES[kind])
        if kind == "start":
            self._display.say(
                f"Before the first step: reward {metrics['eval_start_reward']:.3f} on the held-out prompts."
            )
        return metrics

    def write_step(self, metrics: dict[str, Any]) -> None:
        """All ranks must call this together."""

        def write() -> None:
            for log in self.logs:
                log(metrics)
            if self._transcripts:
                append_lines(self._folder.transcripts, self._transcripts)

        on_first_rank(write)
        self._transcripts = []
        step, display = metrics["step"], self._display
        if "eval_reward" in metrics:
            display.say(f"Step {step}: reward {metrics['eval_reward']:.3f} on the held-out prompts.")
        display.status = f"reward {metrics['reward']:.3f}, logprob gap {metrics['logprob_gap']:.4f}"
        if metrics["skipped_updates"]:
            display.warn(f"Step {step}: the loss or gradient is not finite, so the update was skipped.")

    def summarize(self, title: str, remedy_for_no_signal: str) -> None:
        """On the first rank."""
        folder, display = self._folder, self._display
        metrics = folder.read_metrics()
        write_atomically(folder.plot, plot_metrics(metrics, title))
        if fifth := len(metrics) // 5:
            first, last = (
                sum(line["reward"] for line in part) / fifth for part in (metrics[:fifth], metrics[-fifth:])
            )
            display.say(
                f"Mean reward: {first:.3f} over the first fifth of the steps, {last:.3f} over the last."
            )
        if not any(line["groups_with_signal"] for line in metrics):
            display.warn(
                "all samples of each prompt got the same reward, so there was nothing to learn "
                f"from. {remedy_for_no_signal}"
            )
        display.say(f"Wrote {folder.metrics} and {folder.plot.name}.")
