"""The `megatron-nvfp4` command. Each command imports what it needs when it runs, so start-up stays quick."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from megatron_nvfp4.cli import (
    ablate,
    audit,
    doctor,
    emit,
    evaluate,
    export,
    launch,
    plan,
    probe,
    recipes,
    run,
    simulate,
    train,
    tune,
)
from megatron_nvfp4.cli.output import notices_on_stderr, printable
from megatron_nvfp4.errors import InputError, RunError

__all__ = ["main"]

app = typer.Typer(
    help="Stable 4-bit (NVFP4) reinforcement learning on Megatron-Core mixture-of-experts models.\n\n"
    "A recipe, such as nvfp4-rl, says which layers are quantized and how. The trainer, the checkpoint and "
    "the sampler all follow it. To see a first run, try: megatron-nvfp4 train --recipe nvfp4-rl",
    epilog="Every command exits with 0 if all is well, 1 for findings or a failed run, and 2 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(recipes.recipes)
app.command()(plan.plan)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(export.export)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)
app.command()(emit.emit)
app.command()(audit.audit)
app.command()(doctor.doctor)
app.command()(tune.tune)
app.command()(probe.probe)
app.command()(ablate.ablate)
app.command()(simulate.simulate)
app.command()(launch.launch)
app.command()(launch.job)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 if all is well, 1 for findings or a failed run, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Every file that we print is read back as UTF-8, whatever the locale of a batch job.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    standard_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *place: object) -> str:
        if category.__module__.startswith("megatron_nvfp4."):
            return f"warning: {printable(message)}\n"
        return standard_format(message, category, *place)  # type: ignore[arg-type]

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        with notices_on_stderr():
            app(arguments, prog_name="megatron-nvfp4")
    except (InputError, RunError) as error:
        print("error:", *map(printable, [error, *getattr(error, "__notes__", ())]), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        warnings.formatwarning = standard_format
