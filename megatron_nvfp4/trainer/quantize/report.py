"""The table of what a model really runs, read back from its modules on every pipeline stage."""

from itertools import groupby
from typing import Any

import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from megatron_nvfp4.formats import Format, LinearNumerics
from megatron_nvfp4.numerics import NVFP4
from megatron_nvfp4.recipe.layout import CACHE
from megatron_nvfp4.trainer.notices import announce
from megatron_nvfp4.trainer.quantize.backends import Backend
from megatron_nvfp4.trainer.quantize.numbering import NumberedPlan
from megatron_nvfp4.trainer.quantize.te_backend import numerics_in_force
from megatron_nvfp4.trainer.sites import Model, find_sites, gather_from_stages, layers_of


def running_numerics(linear: Any) -> LinearNumerics | None:
    return getattr(linear, "numerics", None) or numerics_in_force(linear)


def print_report(model: Model, numbered: NumberedPlan, backend: Backend) -> None:
    local = {
        (
            site.position.mtp,
            numbered.layer(site.position),
            site.module,
            _describe(running_numerics(site.linear) or LinearNumerics()),
        )
        for site in find_sites(model)
    }
    local |= {
        (False, numbered.layer(position), CACHE, f"keys {_name(fmt.keys)}, values {_name(fmt.values)}")
        for position, layer in layers_of(model)
        for module in layer.modules()
        if (fmt := getattr(module, "cache_format", None))
    }
    found = sorted(set().union(*gather_from_stages(model, local)))
    if dist.is_initialized() and dist.get_rank() != 0:
        return
    table = Table("Layers", "Modules", "Runs", box=None, pad_edge=False)
    layers = [
        (key, _by_numerics([row[2:] for row in rows])) for key, rows in groupby(found, lambda row: row[:2])
    ]
    for (mtp, content), run in groupby(layers, lambda layer: (layer[0][0], layer[1])):
        numbers = [layer for (_, layer), _ in run]
        label = ("mtp " if mtp else "") + (f"{numbers[0]}-{numbers[-1]}" if numbers[1:] else str(numbers[0]))
        for line, (runs, modules) in enumerate(content.items()):
            table.add_row("" if line else label, modules, runs)
    console = Console(width=160, color_system=None)
    with console.capture() as rendered:
        console.print(table)
    heading = f"Recipe {numbered.plan.recipe.name} on the {backend.name} back end: {backend.reason}."
    announce(f"{heading}\n{rendered.get().rstrip()}")


def _by_numerics(rows: list[tuple[str, str]]) -> dict[str, str]:
    content = {}
    for runs in sorted({runs for _, runs in rows}, reverse=True):
        leaves = [module for module, other in rows if other == runs]
        parents = [leaf.split(".")[0] for leaf in leaves]
        names = (
            parent if parents.count(parent) == 2 else leaf
            for parent, leaf in zip(parents, leaves, strict=True)
        )
        content[runs] = ", ".join(dict.fromkeys(names))
    return content


def _describe(numerics: LinearNumerics) -> str:
    weights, activations = numerics.weights, numerics.activations
    if weights is None:
        return "bf16"
    if isinstance(weights, NVFP4):
        operands = f"nvfp4 W {weights.block}{_four_over_six(weights)}, A "
        operands += (
            f"{activations.scaling}{_four_over_six(activations)}"
            if isinstance(activations, NVFP4)
            else "bf16"
        )
    else:
        operands = "mxfp8" if activations else "mxfp8 weights only"
    return f"{operands}, {numerics.backward} backward"


def _name(fmt: Format | None) -> str:
    return f"nvfp4{_four_over_six(fmt)}" if isinstance(fmt, NVFP4) else "mxfp8" if fmt else "bf16"


def _four_over_six(fmt: NVFP4) -> str:
    if fmt.four_over_six is None:
        return ""
    return f" 4/6({fmt.four_over_six} {fmt.e4m3_max}{' fast' if fmt.fast_error else ''})"
