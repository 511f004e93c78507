"""Makes the paths of a run config mean the same on every node."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.files.bundled import bundled_folder
from megatron_nvfp4.files.hub import hub_file
from megatron_nvfp4.launch.job import JobFolder
from megatron_nvfp4.rl.setup.config import RunConfig


def absolute(setting: str, written: str | os.PathLike[str], remote: bool) -> Path:
    if remote and not Path(written).is_absolute():
        raise InputError(f"{setting} is '{written}'. Over SSH, give its absolute path on the cluster.")
    return Path(written) if remote else Path(written).expanduser().resolve()


@dataclass
class Inputs:
    folder: JobFolder
    remote: bool
    required: dict[str, Path] = field(default_factory=dict)
    copies: dict[Path, str] = field(default_factory=dict)

    def settle(self, config: RunConfig) -> RunConfig:
        """The config as the nodes will read it."""
        paths = {"load": config.load}
        if config.prompts and not hub_file(config.prompts):
            paths["prompts"] = config.prompts
        if Path(config.model).is_absolute() or Path(config.model).expanduser().exists():
            paths["model"] = config.model
        job = config.job.model_dump(include={"script", "engine_checkpoint"}, exclude_none=True)
        if script := job.get("script"):
            job["script"] = self._place("job.script", script)
        if checkpoint := job.get("engine_checkpoint"):
            export = absolute("job.engine_checkpoint", checkpoint, self.remote)
            # An export is renamed into place, so it is the folder above that must exist.
            self._place("job.engine_checkpoint", str(export.parent))
            job["engine_checkpoint"] = str(export)
        placed: dict[str, object] = {key: self._place(key, path) for key, path in paths.items() if path}
        if (held_out := config.evaluation.prompts) and not hub_file(held_out):
            held_out = self._place("evaluation.prompts", held_out)
            placed["evaluation"] = config.evaluation.model_copy(update={"prompts": held_out})
        return config.model_copy(update={**placed, "job": config.job.model_copy(update=job)})

    def _place(self, setting: str, written: str) -> str:
        here = Path(written).expanduser().resolve()
        if here.is_file() and here.is_relative_to(bundled_folder("configs").resolve()):
            # The nodes may have the package in another place.
            copy = self.folder.files / "inputs" / here.name
            self.copies[copy] = here.read_text(encoding="utf-8")
            return str(copy)
        self.required[setting] = path = absolute(setting, written, self.remote)
        if not (self.remote or path.exists()):
            raise InputError(f"{setting}: there is no {path}. Check the path.")
        return str(path)
