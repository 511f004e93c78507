"""Decides what `bitwise: auto` means for a run."""

from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.layout_check import check_bitwise
from megatron_nvfp4.trainer.quantize.backends import choose_backend


def reason_against_bitwise(
    config: RunConfig, shapes: ModelShapes, plan: PrecisionPlan, hf_config: Any, earlier: RunConfig | None
) -> str | None:
    """`earlier` is the config of the run that this one resumes."""
    if earlier and not earlier.bitwise:
        return "The run was saved without it. To turn it on, set bitwise=true."
    if config.engine.kind != "builtin":
        return "A server is used in that mode only with bitwise=true."
    try:
        check_bitwise(config, shapes, plan)
    except InputError as refusal:
        return str(refusal).partition(". ")[0] + "."
    if hf_config.rope_parameters["rope_type"] != "default":
        return "It does not cover scaled rotary embeddings."
    if choose_backend(config.backend, plan).name == "te":
        return "It would take the place of the te back end."
    return None
