"""Works out what a MODEL argument names, and where its tokenizer lies."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.hub import cached_folder, has_weights, model_folder
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.shapes import ModelShapes

LATEST_NAME = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Located:
    model: str
    shapes: ModelShapes
    training_checkpoint: Path | None
    config: str | None = None

    def weights_folder(self) -> Path:
        """Downloads them if need be."""
        folder = self.training_checkpoint or model_folder(self.model)
        if not (self.training_checkpoint or has_weights(folder)):
            raise InputError(
                f"{self.model} has no weights in safetensors format. Give a folder with model.safetensors or "
                "its index, or a run's folder."
            )
        return folder

    def run_settings(self) -> Path | None:
        """Where the run.yaml of a checkpoint's run would be."""
        checkpoint = self.training_checkpoint
        return checkpoint.resolve().parent.parent / "run.yaml" if checkpoint else None

    def origin(self) -> str | None:
        """The Hugging Face folder or id that has the tokenizer: for a run, the model that it began with."""
        if self.config or (settings := self.run_settings()) is None:
            return self.config or self.model
        try:
            return str(yaml.safe_load(settings.read_bytes())["model"])
        except (OSError, LookupError, TypeError, yaml.YAMLError):
            return None

    def origin_weights(self) -> Path | None:
        """Where that model's weights lie, if they are on this machine."""
        if (origin := self.origin()) is None:
            return None
        folder = model_folder(origin) if Path(origin).expanduser().exists() else cached_folder(origin)
        return folder if folder and has_weights(folder) and any(folder.glob("*.safetensors")) else None


def locate(model: str, config: str | None = None) -> Located:
    """`model` may also be a run's folder, a folder of checkpoints, or one, which `config` then describes."""
    path = Path(model).expanduser()
    checkpoint = None
    if path.is_dir() and not has_weights(path):
        checkpoint = named_checkpoint(path)
        if checkpoint is None and (path / "run.yaml").exists():
            raise InputError(f"The run in {path} has saved no checkpoint yet. Let it reach one.")
    if config and not checkpoint:
        raise InputError(f"--config describes a Megatron checkpoint, and {model} is none. Leave it out.")
    if checkpoint and not (config or (checkpoint / "config.json").exists()):
        raise InputError(
            f"{checkpoint} is a Megatron checkpoint that `train` did not write, so it has no config.json. "
            "Name the model's Hugging Face id, folder or config.json with --config."
        )
    return Located(model, describe_model(config or checkpoint or model), checkpoint, config)


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / f"iter_{iteration:07d}"


def latest_checkpoint(root: Path) -> Path | None:
    """By Megatron's marker file, or else the newest. A checkpoint's own folder stands for itself."""
    if (root / "metadata.json").exists():
        return root
    if not (root / LATEST_NAME).exists():
        return max(root.glob("iter_[0-9]*/"), default=None)
    latest = (root / LATEST_NAME).read_text(errors="replace").strip()
    folder = iteration_folder(root, int(latest)) if latest.isdecimal() else root / "release"
    if not folder.is_dir():
        raise InputError(
            f"{root / LATEST_NAME} says '{latest[:20]}', but there is no {folder}. Correct that file."
        )
    return folder


def named_checkpoint(path: Path) -> Path | None:
    """The one that a user means by a run's folder, by its checkpoints folder, or by a checkpoint."""
    return latest_checkpoint(path) or latest_checkpoint(path / "checkpoints")
