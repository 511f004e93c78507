"""Checks that a command continues the run that a checkpoint is of. No torch."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from megatron_nvfp4.checkpoints.record import read_record
from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.document import Document, validate
from megatron_nvfp4.files.hub import local_model_folder
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.rl.output.run_folder import RunFolder
from megatron_nvfp4.rl.setup.config import RunConfig, load_run_config
from megatron_nvfp4.rl.setup.fingerprints import NO_WEIGHTS, Fingerprints, fingerprints

# Under other values of these, a checkpoint would not fit, or the data would silently start over.
_FIXED = ("seed", "optimizer.name", "optimizer.trainable_layers")
# For each fingerprint, the change that allows it to differ, and how to say that it does.
_CHANGES = {
    "weights": ("model", "{now.model} holds other weights than the run's model did"),
    "load": ("model", "load is {now.load}, and it was {then.load}"),
    "reward": ("reward", "the reward is '{now.reward_name}', and it was '{then.reward_name}'"),
    "prompts": ("data", "the prompts or labels of {data}, or their order, differ from the run's"),
    "rows": ("data", "columns of {data} that the reward reads differ from the run's"),
    "template": ("data", "rollout.chat_template or rollout.template_options differs from the run's"),
    "tokenizer": ("model", "{now.model} has another tokenizer or chat template than the run's model did"),
}
_EFFECTS = {
    "model": "to go on from the checkpoint's weights with this model's config and tokenizer",
    "reward": "to go on with this reward",
    "data": "to go on with this data",
}


@dataclass(frozen=True)
class SavedRun:
    checkpoint: Path
    folder: RunFolder
    config: RunConfig
    fingerprints: Fingerprints | None
    """None if the checkpoint is of a release that took none."""

    @classmethod
    def latest(cls, folder: RunFolder) -> "SavedRun | None":
        if (checkpoint := folder.latest_checkpoint()) is None:
            return None
        record = read_record(checkpoint)
        if record is None or "settings" not in record.run:
            return cls(checkpoint, folder, load_run_config(folder.settings), None)
        config = validate(Document(record.run["settings"], {(): str(checkpoint)}), RunConfig)
        return cls(checkpoint, folder, config, record.run["fingerprints"])

    def require_same_settings(self, config: RunConfig) -> None:
        path = self.folder.path
        for key in _FIXED:
            before, now = attrgetter(key)(self.config), attrgetter(key)(config)
            if before != now:
                raise InputError(
                    f"{path} was started with {key}={before}, not {now}. Keep it, or start a new run."
                )
        if config.objective.kl_coefficient and not self.folder.starting_policy.exists():
            raise InputError(
                f"{path} was started without a KL penalty, so its starting policy was not kept. "
                "Set objective.kl_coefficient=0, or start a new run from its checkpoint with `load`."
            )

    def require_same_architecture(
        self, shapes: ModelShapes, ignored: Collection[str], may_change: bool
    ) -> None:
        """A change may be asked for, as long as the checkpoint's tensors still fit."""
        saved = describe_model(self.checkpoint)
        keys = (saved.config | shapes.config).keys() - set(ignored)
        changed = sorted(key for key in keys if saved.config.get(key) != shapes.config.get(key))
        fits = _tensor_shapes(saved) == _tensor_shapes(shapes)
        if changed and not (fits and may_change):
            raise InputError(
                f"{self.checkpoint} is of another model: the configs differ in {', '.join(changed[:5])}. "
                f"Name the earlier model, {'pass --change-model, ' * fits}or start a new run."
            )

    def compare(
        self, config: RunConfig, found: Fingerprints, allowed: Collection[str], reward_reads_row: bool
    ) -> Fingerprints:
        """Refuses a change that is not `allowed`. Returns the run's fingerprints until now."""
        saved = self._fingerprints_of_old_paths(config) if self.fingerprints is None else self.fingerprints
        for name, (change, cause) in _CHANGES.items():
            is_moot = (name == "rows" and not reward_reads_row) or found.get(name) == NO_WEIGHTS
            if name in saved and name in found and saved[name] != found[name] and not is_moot:
                if change in allowed:
                    continue
                cause = cause.format(now=config, then=self.config, data=config.prompts or "the sorting task")
                raise InputError(
                    f"Cannot resume {self.folder.path}: {cause}. Restore that, start a new run, or pass "
                    f"--change-{change} {_EFFECTS[change]}."
                )
        return saved

    def _fingerprints_of_old_paths(self, config: RunConfig) -> Fingerprints:
        """Where the command names other files, and the earlier ones are still there."""
        then, prompts = self.config, None
        if (then.prompts, then.data) != (config.prompts, config.data):
            with suppress(InputError):
                prompts = then.read_prompts()
        return fingerprints(
            then, local_model_folder(then.model) if then.model != config.model else None, prompts
        )


def _tensor_shapes(shapes: ModelShapes) -> list[object]:
    linears = [(one.name, one.rows, one.columns, one.copies, one.bias) for one in shapes.linears]
    return [*linears, *shapes.tensors]
