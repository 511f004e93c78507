import os
from pathlib import Path
from typing import Annotated

import typer

from megatron_nvfp4.cli.options import RECIPE_HELP, JsonOption, ModelOption, OverwriteOption
from megatron_nvfp4.cli.output import print_json
from megatron_nvfp4.cli.output_files import output_file, write_output
from megatron_nvfp4.cli.probe_tables import print_report
from megatron_nvfp4.errors import InputError

_WINDOWS = 4
# A layer whose error sits in one token, an attention sink, gives its estimate one sample a window.
_RANKING_WINDOWS = 16


def probe(
    model: ModelOption,
    recipes: Annotated[
        list[str], typer.Option("--recipe", metavar="RECIPE...", help=f"{RECIPE_HELP} You can give several.")
    ],
    text: Annotated[
        Path, typer.Option(metavar="FILE", help="The text to measure on, as plain text or JSONL.")
    ],
    more_recipes: Annotated[list[str] | None, typer.Argument(metavar="RECIPE", hidden=True)] = None,
    windows: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4096,
            help="The number of windows, which are consecutive pieces from the start of the text. "
            f"The default is {_WINDOWS}, or {_RANKING_WINDOWS} with --suggest.",
        ),
    ] = None,
    window_tokens: Annotated[
        int | None,
        typer.Option(min=2, max=32768, help="The number of tokens in a window. The default is 384."),
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Print a table of each recipe's layers.")] = False,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Measure each layer's effect instead of estimating it. This is slow."),
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="PNG", help="Plot the results in this new file.")
    ] = None,
    suggest: Annotated[
        Path | None,
        typer.Option(metavar="YAML", help="Write a new recipe that keeps the most sensitive layers in BF16."),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            "--budget",
            metavar="SIZE",
            help="How much --suggest may keep in BF16: a number of layers such as 4, a share such as 15%, or "
            "a size such as 2GiB. The default is as much as the recipe keeps.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure what recipes do to a model's predictions on a text.

    This compares each recipe with BF16 and trains nothing. It holds one layer's weights at a time, on a GPU
    if there is one.
    """
    from megatron_nvfp4.study.probe.request import read_request
    from megatron_nvfp4.study.probe.suggestion import Suggestion
    from megatron_nvfp4.trainer.notices import silence_upstream_notices

    if budget is not None and suggest is None:
        raise InputError("--budget is for --suggest. Add --suggest FILE, or leave it out.")
    plot = output_file(plot, "--plot", overwrite, ".png")
    suggest = output_file(suggest, "--suggest", overwrite, ".yaml", ".yml")
    request = read_request(
        model,
        [*recipes, *(more_recipes or [])],
        text.expanduser(),
        windows=windows or (_RANKING_WINDOWS if suggest else _WINDOWS),
        window_tokens=window_tokens,
        exact=exact,
    )
    suggestion = Suggestion(request, budget, suggest) if suggest else None
    silence_upstream_notices()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in `export`

    from megatron_nvfp4.rl.output.display import Display
    from megatron_nvfp4.study.probe.measure import measure

    report, layer_kl = measure(
        request, suggestion.candidates if suggestion else (), Display(shown=True).track
    )
    files: dict[Path, str | bytes] = {}
    if suggest and suggestion:
        files[suggest], report["suggestion"] = suggestion.choose(layer_kl)
    if as_json:
        print_json(report)
    else:
        print_report(report, layers)
    if plot:
        from megatron_nvfp4.study.probe.plot import plot_report

        files[plot] = plot_report(report)
    for path, content in files.items():
        write_output(path, content)
