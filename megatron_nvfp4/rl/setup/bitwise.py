"""Decides what `bitwise: auto` means for a run, in `train` and in `launch` alike. No torch."""

from dataclasses import replace

from megatron_nvfp4.errors import Refusal
from megatron_nvfp4.models.shapes import ModelShapes
from megatron_nvfp4.recipe import PrecisionPlan
from megatron_nvfp4.rl.setup.config import RunConfig
from megatron_nvfp4.rl.setup.layout_check import needs_bitwise, setup_of
from megatron_nvfp4.targets.limits import Engine, refusals


def reason_against_bitwise(
    config: RunConfig,
    shapes: ModelShapes,
    plan: PrecisionPlan,
    earlier: RunConfig | None,
    uses_te: bool,
    engine: Engine | None = None,
) -> str | None:
    """`earlier` is the config of the run that this one resumes. Only `launch` knows the servers' `engine`."""
    if needs_bitwise(config, plan):
        return None
    if earlier and not earlier.ran_bitwise:
        return "The run was saved without it. To turn it on, set bitwise=true."
    setup = setup_of(config, shapes, plan, bitwise=True)
    if refusal := next(refusals(replace(setup, engine=engine or setup.engine)), None):
        return unless_it_began_so(f"{refusal.cause}.", earlier)
    if config.job.engine_plugin is False:
        return unless_it_began_so("It needs the serving plugin, and job.engine_plugin is false.", earlier)
    return "It would take the place of the te back end." if uses_te and not earlier else None


def notice_of(reason: str) -> str:
    return f"Bitwise mode is off. {reason} Trainer and sampler will give different logprobs: see logprob_gap."


def unless_it_began_so(reason: str, earlier: RunConfig | None) -> str:
    """A resumed run does not lose the mode unasked."""
    if earlier and earlier.ran_bitwise:
        cause = f"The run was saved in bitwise mode, which it would now lose. {reason.rstrip('.')}"
        raise Refusal(cause, "Undo that change, or set bitwise=false")
    return reason
