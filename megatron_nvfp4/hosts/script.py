"""Runs an unedited Megatron script under a recipe."""

import runpy
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.hosts.selection import Selection, select
from megatron_nvfp4.trainer.cpu import megatron_training_on_cpu


def run_script(script: Path, arguments: Sequence[str], selection: Selection) -> None:
    import_module("megatron.training")  # `select` patches it only where it is in use
    sys.argv = [str(script), *arguments]
    with megatron_training_on_cpu(), prebuilt_dataset_helpers(), select(selection):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            if stop.code or {"-h", "--help"} & set(arguments):
                raise
    if not selection.models_reached:
        raise RunError(
            f"{script} ended without building a Megatron-Core GPTModel or HybridModel in this process, so "
            f"recipe '{selection.recipe.name}' never reached what it trained. Call apply_recipe where the "
            "model is built."
        )


def prebuilt_dataset_helpers() -> AbstractContextManager:
    """megatron-core's wheel ships these compiled, yet `pretrain` runs a Makefile that the wheel lacks."""
    datasets = import_module("megatron.core.datasets.utils")
    if Path(datasets.__file__ or "").with_name("Makefile").exists():
        return nullcontext()
    return patch.object(datasets, "compile_helpers", lambda: None)
