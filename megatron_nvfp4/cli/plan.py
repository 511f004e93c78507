from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megatron_nvfp4.cli.options import JsonOption, ModelOption, RecipeArgument
from megatron_nvfp4.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from megatron_nvfp4.recipe import PrecisionPlan


def plan(
    recipe: RecipeArgument,
    model: ModelOption,
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel size.")] = 1,
    ep: Annotated[int, typer.Option(min=1, help="Expert-parallel size.")] = 1,
    etp: Annotated[int, typer.Option(min=1, help="Expert tensor-parallel size.")] = 1,
    pp: Annotated[int, typer.Option(min=1, help="Pipeline stages.")] = 1,
    cp: Annotated[int, typer.Option(min=1, help="Context-parallel size.")] = 1,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Trainer GPUs, for the memory estimate. The default is the fewest for the layout, or "
            "without a layout the fewest that hold the trainer.",
        ),
    ] = None,
    gpu_memory_gib: Annotated[
        float, typer.Option(min=1, help="The memory of one GPU, for finding the fewest.")
    ] = 80,
    offload: Annotated[
        bool, typer.Option(help="Whether the memory estimate keeps the optimizer's state on the host.")
    ] = False,
    tokens: Annotated[
        int, typer.Option(min=1, help="Tokens in a microbatch, for the memory estimate.")
    ] = 8192,
    recompute: Annotated[
        bool, typer.Option(help="Whether the memory estimate assumes that layers are recomputed.")
    ] = True,
    as_json: JsonOption = False,
) -> None:
    """Show what a recipe does to each layer of a model.

    This reads only the model's config.json, and also estimates the memory that training needs. The exit
    code is 1 if the parallel layout would split a block of values that share a scale.
    """
    from megatron_nvfp4.errors import InputError
    from megatron_nvfp4.models import describe_model, plan_model
    from megatron_nvfp4.models.layouts import on_fewest_gpus
    from megatron_nvfp4.models.memory import USABLE_SHARE, MemoryModel, Workload
    from megatron_nvfp4.models.parallelism import Parallelism
    from megatron_nvfp4.models.planning import cache_bytes, footprint, sharding_cautions, sharding_problems
    from megatron_nvfp4.recipe import load_recipe
    from megatron_nvfp4.targets.limits import Setup, require_within_limits

    loaded = load_recipe(recipe)
    shapes = describe_model(model)
    resolved = plan_model(loaded, shapes)
    require_within_limits(Setup(plan=resolved, shapes=shapes))
    size = footprint(resolved, shapes)
    cache = {"bf16": cache_bytes(None, shapes), "packed": cache_bytes(resolved, shapes)}
    parallelism = Parallelism(tensor=tp, context=cp, expert=ep, expert_tensor=etp, pipeline=pp)
    problems = sharding_problems(resolved, shapes, parallelism)
    cautions = sharding_cautions(resolved, parallelism)
    ranks = gpus or parallelism.fewest_ranks
    if ranks % parallelism.fewest_ranks:
        raise InputError(f"This layout needs a multiple of {parallelism.fewest_ranks} GPUs. Change --gpus.")
    workload = Workload(
        parallel=parallelism, ranks=ranks, tokens=tokens, recompute=recompute, offloads_optimizer=offload
    )
    fewest = None
    if gpus is None and parallelism == Parallelism() and not problems:
        fewest = on_fewest_gpus(resolved, shapes, workload, USABLE_SHARE * gpu_memory_gib * 2**30)
        workload = fewest or workload
    layout = workload.parallel.model_dump(exclude_defaults=True)
    memory = None if problems else MemoryModel(resolved, shapes).trainer(workload)
    if as_json:
        print_json(
            {
                "recipe": loaded.name,
                "family": shapes.model_type,
                "layers": _layer_records(resolved, mtp=False),
                "mtp_layers": _layer_records(resolved, mtp=True),
                "parameters": {"total": size.parameters, "quantized": size.quantized_parameters},
                "bytes": {"bf16": size.bf16_bytes, "packed": size.packed_bytes},
                "kv_cache_bytes_per_token": cache,
                "memory_per_gpu": memory
                and {"gpus": workload.ranks, "layout": layout, "total": memory.total, **vars(memory)},
                "parallel": {"blocks_whole": not problems, "problems": problems, "cautions": cautions},
            }
        )
    else:
        print(
            printable(f"{loaded.name} on {model} ({shapes.model_type}, {len(shapes.layer_names)} layers)\n")
        )
        print_table([("Layers", "Modules", "Precision", "Decided by"), *_folded_rows(resolved)])
        share = size.quantized_parameters / size.parameters
        in_use = [precision for precision in loaded.precisions if precision in resolved.precisions()]
        summary = [
            *((precision.name, precision.summary()) for precision in in_use),
            (
                "Parameters",
                f"{size.parameters:,}, of which {size.quantized_parameters:,} quantized ({share:.1%})",
            ),
            ("Weights", f"{_bytes(size.bf16_bytes)} in BF16, {_bytes(size.packed_bytes)} packed"),
        ]
        packed = f", {cache['packed']:,} packed" if resolved.cache_formats else ""
        summary.append(("KV cache", f"{cache['bf16']:,} bytes a token in BF16{packed}"))
        if parallelism != Parallelism():
            verdict = "does not fit" if problems else "every block stays whole"
            summary.append(("Layout", f"TP {tp}, EP {ep}, ETP {etp}, PP {pp}: {verdict}"))
            summary += [("", remark) for remark in problems + cautions]
        if memory:
            summary.append(("Memory", f"about {memory} on each of {workload.ranks} trainer GPU(s)"))
            if fewest:
                sizes = "".join(f", parallel.{name}={size}" for name, size in layout.items())
                summary.append(("", f"the fewest GPUs of {gpu_memory_gib:g} GiB that hold it{sizes}"))
            if memory.host:
                summary.append(("", f"and {_bytes(memory.host)} of host memory for each"))
            recomputed = "recomputed" if recompute else "kept"
            summary.append(
                ("", f"with distributed Adam, microbatches of {tokens:,} tokens, activations {recomputed}")
            )
        print()
        print_table(summary)
    if problems:
        raise typer.Exit(1)


def _layer_records(plan: "PrecisionPlan", *, mtp: bool) -> list[dict[str, Any]]:
    layers = plan.layout.mtp_layers if mtp else plan.layout.layers
    records: list[dict[str, Any]] = [
        {"index": index, "modules": {}, "rules": {}} for index in range(len(layers))
    ]
    for site, precision in (*plan.items(), *plan.cache_items()):
        if site.mtp == mtp:
            records[site.layer]["modules"][site.module] = precision.format
            if rule := plan.rule(site.layer, site.module, mtp=mtp):
                records[site.layer]["rules"][site.module] = rule.place
    return records


def _folded_rows(plan: "PrecisionPlan") -> list[tuple[str, str, str, str]]:
    """One row for all layers in which a rule decided the same modules."""
    from megatron_nvfp4.recipe.layer_selection import format_layers
    from megatron_nvfp4.recipe.layout import CACHE, CACHE_PARTS, MODULE_GROUPS

    decided: dict[tuple[bool, str, str, str], list[int]] = {}
    for site, precision in (*plan.items(), *plan.cache_items()):
        rule = plan.rule(site.layer, site.module, mtp=site.mtp)
        reason = f"{Path(rule.place).name}: {rule}" if rule else "no rule"
        decided.setdefault((site.mtp, precision.name, reason, site.module), []).append(site.layer)
    rows: dict[tuple[bool, tuple[int, ...], str, str], list[str]] = {}
    for (mtp, name, reason, module), layers in decided.items():
        rows.setdefault((mtp, tuple(layers), name, reason), []).append(module)

    def fold_modules(modules: list[str]) -> str:
        whole = {
            leaf: group
            for group, leaves in (MODULE_GROUPS | {CACHE: CACHE_PARTS}).items()
            for leaf in leaves
            if {*leaves} <= {*modules}
        }
        return ", ".join(dict.fromkeys(whole.get(module, module) for module in modules))

    table = []
    for (mtp, numbers, name, reason), modules in sorted(rows.items()):
        runs = format_layers(numbers).split(", ")
        # Hybrid models interleave their layers, which makes for long lists.
        lines = [", ".join(runs[start : start + 6]) for start in range(0, len(runs), 6)]
        table.append((f"{'MTP ' * mtp}{lines[0]}", fold_modules(modules), name, reason))
        table += [(f"  {line}", "", "", "") for line in lines[1:]]
    return table


def _bytes(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
