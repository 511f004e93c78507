"""A checkpoint as a party of the audit, and the faults that it can have on its own."""

from megatron_nvfp4.audit.checkpoint.config import Checkpoint, Declaration
from megatron_nvfp4.audit.checkpoint.files import loaded_tensors
from megatron_nvfp4.audit.checkpoint.tensors import StoredTensors
from megatron_nvfp4.audit.checkpoint.unquantized import check_unquantized
from megatron_nvfp4.audit.report import Report
from megatron_nvfp4.audit.sampler import Sampler
from megatron_nvfp4.audit.side import CHECKPOINT, Side, audited_linears, describe_linears, weight_settings
from megatron_nvfp4.models.shapes import Linear, ModelShapes


def checkpoint_side(checkpoint: Checkpoint, engine: str, shapes: ModelShapes, report: Report) -> Side:
    side = Side(name=CHECKPOINT)
    declaration = checkpoint.declaration
    if declaration is None:
        side.formats = dict.fromkeys(audited_linears(shapes), "bf16")
        return side
    side.formats = declaration.formats(shapes, engine)
    if side.formats is None:
        report.warning(
            "checkpoint-layout",
            f"The checkpoint's layout is '{declaration.quant_method}', so its layers were not checked. "
            "Export one in the ModelOpt layout.",
        )
        return side
    _report_exclusions(declaration, shapes, report)
    block = {"NVFP4": 16, "W4A16_NVFP4": 16, "MXFP8": 32}.get(declaration.algorithm)
    if block and declaration.group_size not in (None, block):
        report.error(
            "group-size",
            f"The checkpoint's group_size is {declaration.group_size}, but {declaration.algorithm} has a "
            f"scale for each {block} values, so engines would misread it. Export again.",
        )
    if checkpoint.recipe:
        origin = f"exported under {checkpoint.recipe.name}"
        side.quantizers = [
            weight_settings(precision, origin)
            for precision in checkpoint.recipe.linear_precisions
            if precision.format == "nvfp4"
        ]
    elif side.uses("nvfp4"):
        report.note("The checkpoint does not record how its weights were quantized (blocks, 4/6).")
    return side


def check_contents(
    checkpoint: Checkpoint,
    stored: Side,
    others: list[Side],
    sampler: Sampler | None,
    shapes: ModelShapes,
    report: Report,
    *,
    thorough: bool,
) -> None:
    entries, whole = loaded_tensors(checkpoint.folder, shapes, report) if checkpoint.folder else ({}, False)
    tensors, declaration = StoredTensors(entries) if whole else None, checkpoint.declaration
    if not entries:
        report.note("The checkpoint's tensors were not checked: give its folder, with the safetensors files.")
    elif tensors and stored.formats:
        tensors.check(stored.formats, shapes, report, thorough=thorough)
    if not declaration:
        return
    scaling = {
        side.name: setting.value
        for side in others
        for quantizer in side.quantizers
        if (setting := quantizer.get("activation scales"))
    }
    _report_label(checkpoint, declaration, tensors, scaling, shapes, report)
    check_unquantized(declaration, entries, sampler, shapes, report)
    if tensors and stored.formats and not (sampler and sampler.plugin):
        packed = [linear for linear, found in stored.formats.items() if found == "nvfp4"]
        static = [linear for linear in packed if declaration.algorithm_of(linear) == "NVFP4"]
        _report_input_scales(static, tensors, scaling, report)


def _report_input_scales(
    linears: list[Linear], tensors: StoredTensors, scaling: dict[str, str], report: Report
) -> None:
    """Engines have per-token scales, which need no input_scale, for routed experts only."""
    in_use = {scaling["the sampler"]} if "the sampler" in scaling else {*scaling.values()}
    if in_use == {"bf16"}:
        return
    routed = [linear for linear in linears if linear.routed]
    tensors.check_input_scales([linear for linear in linears if not linear.routed], "error", report)
    if tensors.has_suffix(".input_scale"):  # the label's check reports a checkpoint without any
        tensors.check_input_scales(routed, "warning" if in_use == {"per_token"} else "error", report)


def _report_label(
    checkpoint: Checkpoint,
    declaration: Declaration,
    tensors: StoredTensors | None,
    wanted: dict[str, str],
    shapes: ModelShapes,
    report: Report,
) -> None:
    algorithms = declaration.expert_algorithms(shapes)
    if "W4A16_NVFP4" in algorithms:
        quantizing = [name for name, value in wanted.items() if value != "bf16"]
        if quantizing:
            report.error(
                "checkpoint-label",
                f"The checkpoint is labelled weights-only (W4A16_NVFP4), but activations are 4-bit in "
                f"{' and '.join(quantizing)}. Export it under the recipe that you train with.",
            )
    if "NVFP4" not in algorithms:
        return
    evidence = None
    groups = (declaration.config_groups or {}).values()
    if checkpoint.recipe and {precision.activations for precision in checkpoint.recipe.linear_precisions} == {
        "bf16"
    }:
        evidence = f"it was exported under {checkpoint.recipe.name}"
    elif groups and not any(group.input_activations for group in groups):
        evidence = "its config_groups have no input_activations"
    elif "bf16" in wanted.values() and wanted.get("the sampler") != "bf16":
        evidence = f"activations are BF16 in {next(name for name in wanted if wanted[name] == 'bf16')}"
    elif (
        tensors and not tensors.has_suffix(".input_scale") and not {"per_token", "bf16"} & {*wanted.values()}
    ):
        evidence = "it has no input_scale tensors, which only per-token scales can do without"
    if evidence:
        report.error(
            "checkpoint-label",
            f"The checkpoint is labelled W4A4 (quant_algo NVFP4), but looks weights-only: {evidence}. "
            "Engines would quantize activations that training never did. Label it W4A16_NVFP4.",
        )


def _report_exclusions(declaration: Declaration, shapes: ModelShapes, report: Report) -> None:
    if patterns := [entry for entry in declaration.excluded or [] if entry.startswith("re:")]:
        report.warning(
            "exclusions",
            f"The exclusion '{patterns[0]}' is a regular expression, which neither engine's ModelOpt parser "
            "understands, so it spares nothing. List full module names.",
        )
    in_sglang, in_vllm = (declaration.formats(shapes, engine) or {} for engine in ("sglang", "vllm"))
    if differing := [linear for linear in in_sglang if in_sglang[linear] != in_vllm[linear]]:
        report.warning(
            "exclusions",
            "SGLang and vLLM read the checkpoint's exclusions differently for "
            f"{describe_linears(differing, shapes)}. SGLang needs the experts' whole name, and vLLM takes "
            "any substring. List full module names, such as model.layers.2.mlp.experts.",
        )
