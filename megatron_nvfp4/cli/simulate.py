from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, JsonOption, OptionalModelOption, OverwriteOption
from megatron_nvfp4.cli.output import print_json, print_table, printable
from megatron_nvfp4.cli.output_files import output_file, write_output
from megatron_nvfp4.errors import InputError

if TYPE_CHECKING:
    from megatron_nvfp4.files.document import Document
    from megatron_nvfp4.study.simulate.sweep import Sweep


def simulate(
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]",
            help="The job to estimate: the path of a YAML file, or a shipped name. "
            "The default is qwen3-30b-a3b.",
        ),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option("--recipe", metavar="RECIPE", help=f"{RECIPE_HELP} You can repeat this option."),
    ] = None,
    model: OptionalModelOption = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            "--gpu",
            metavar="GPU",
            help="The kind of GPU: h100, h200, b200, gb200, or a file that describes one.",
        ),
    ] = None,
    nodes: Annotated[int | None, typer.Option(help="The number of nodes to split.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change one setting, such as mismatch.threshold=0.01."
        ),
    ] = None,
    times_from: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN",
            help="Use the times that `train` measured in this run's folder. Without CONFIG, estimate that "
            "same run under other schedules.",
        ),
    ] = None,
    mismatch_from: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Read how far trainer and sampler disagree from a run's folder or the output of "
            "`probe --json`. You can repeat this option.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Plot the splits and a timeline in this new file.")
    ] = None,
    overwrite: OverwriteOption = False,
    top: Annotated[int, typer.Option(min=1, help="The number of splits to show.")] = 10,
    assumptions: Annotated[
        bool, typer.Option("--assumptions", help="List each assumption and its source.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Estimate how to split nodes between training and sampling.

    This needs no GPU, and reads only the model's config.json. The exit code is 1 if no split fits in
    memory, or if none is known to meet the setting mismatch.threshold.
    """
    from megatron_nvfp4.files.settings import command_line_changes
    from megatron_nvfp4.study.simulate import report
    from megatron_nvfp4.study.simulate.config import load_simulation
    from megatron_nvfp4.study.simulate.measured_run import read_run
    from megatron_nvfp4.study.simulate.sweep import replay, sweep

    plot = output_file(plot, "--plot", overwrite, ".png")
    options: dict[str, Any] = {"recipe": recipe or None, "model": model, "gpu": gpu, "nodes": nodes}
    run = None if times_from is None else read_run(times_from)
    if run is not None and config is None:
        _refuse_what_a_replay_ignores(command_line_changes(overrides or (), **options))
        own = run.config.asynchronous  # its schedule stands beside the default ones, unless --set says which
        tried = f"max_staleness: [0, 1, {own.max_staleness}], sync_interval: [1, {own.sync_interval}]"
        simulation = load_simulation(None, [f"asynchronous={{{tried}}}", *(overrides or ())])
        result = replay(simulation, run, mismatch_from or ())
    else:
        result = sweep(load_simulation(config, overrides or (), **options), mismatch_from or (), run)

    if as_json:
        print_json(report.as_json(result))
    else:
        _print(result, top, assumptions)
    if plot is not None and result.estimates:
        from megatron_nvfp4.study.simulate.plot import plot_sweep

        write_output(plot, plot_sweep(result))
    if result.best is None:
        raise typer.Exit(1)


def _print(result: "Sweep", top: int, with_assumptions: bool) -> None:
    from megatron_nvfp4.study.simulate import report

    print(printable(report.heading(result)), end="\n\n")
    if with_assumptions:
        figures = report.assumptions(result).items()
        rows = [(name, f"{figure['value']:g}", figure["source"]) for name, figure in figures]
        print_table([("Assumption", "Value", "Source"), *rows])
        print()
    if result.estimates:
        print_table(report.table(result, top))
        print()
    print(printable("\n".join(report.remarks(result, top))))


def _refuse_what_a_replay_ignores(changes: list["Document"]) -> None:
    from megatron_nvfp4.study.simulate.report import USED_IN_A_REPLAY

    for change in changes:
        ((key, value),) = change.data.items()
        if key not in ("asynchronous", "mismatch") and not (
            key == "assumptions" and isinstance(value, dict) and set(value) <= USED_IN_A_REPLAY
        ):
            raise InputError(
                f"{change.place(())}: a replay keeps the run's model, recipe and hardware, and changes only "
                "`asynchronous` and `mismatch`. Name a CONFIG to carry its times over to other settings."
            )
