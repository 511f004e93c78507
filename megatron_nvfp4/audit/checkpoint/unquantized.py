"""What a checkpoint must exclude from quantization besides its BF16 linears: routers, MTP layers, towers."""

from collections.abc import Mapping
from dataclasses import replace

from megatron_nvfp4.audit.checkpoint.config import Declaration
from megatron_nvfp4.audit.report import Report, some
from megatron_nvfp4.audit.sampler import Sampler
from megatron_nvfp4.audit.side import describe_linears
from megatron_nvfp4.files.tensor_headers import FileTensor
from megatron_nvfp4.models.shapes import Linear, ModelShapes

# Of the families here, vLLM 0.35 hands the quantization to these routers alone, and SGLang 1.0.1 to none.
_QUANTIZED_ROUTERS_IN_VLLM = ("qwen3_moe", "qwen3_vl_moe")
_PLAIN_TYPES = ("BF16", "F16", "F32")
_DRAFT_FLAGS = ("--speculative-config", "-sc", "--spec-method", "--speculative-algorithm")


def check_unquantized(
    declaration: Declaration,
    tensors: Mapping[str, FileTensor],
    sampler: Sampler | None,
    shapes: ModelShapes,
    report: Report,
) -> None:
    engines = [sampler.engine] if sampler else ["sglang", "vllm"]

    def declared(linears: list[Linear]) -> list[Linear]:
        formats = [declaration.formats(shapes, engine, linears) or {} for engine in engines]
        return [linear for linear in linears if any(each.get(linear, "bf16") != "bf16" for each in formats)]

    def is_plain(linear: Linear) -> bool | None:
        # Experts may also be stored as one tensor for each layer.
        names = (f"{linear.name_of(0)}.weight", f"{linear.engine_name}.down_proj")
        return next((tensors[name].dtype in _PLAIN_TYPES for name in names if name in tensors), None)

    inside = [linear for linear in shapes.linears if linear.layer is not None and not linear.mtp]
    routers = [linear for linear in inside if not linear.megatron_path]
    if packed := [linear for linear in routers if is_plain(linear) is False]:
        report.error(
            "stored-type",
            f"The checkpoint stores {describe_linears(packed, shapes)} packed, but a trainer routes with "
            "unquantized weights. Export again, and exclude them.",
        )
    _report_routers(declared([each for each in routers if each not in packed]), sampler, shapes, report)

    drafts = [linear for linear in shapes.linears if linear.mtp and linear.megatron_path]
    quantized = declared(drafts)
    wrong = [linear for linear in drafts if is_plain(linear) == (linear in quantized)]
    if wrong:
        words = sampler.launch.words if sampler else []
        in_use = any(word.replace("_", "-").startswith(_DRAFT_FLAGS) for word in words)
        layer, plain = shapes.mtp_layer_names[wrong[0].layer or 0], wrong[0] in quantized
        report.add(
            "error" if in_use and engines == ["vllm"] else "warning",
            "not-excluded",
            f"The MTP layer {layer} is stored {'in BF16 but not' if plain else 'packed but'} excluded from "
            f"quantization, so an engine that drafts tokens with it may fail to load it. "
            + (f"Exclude '{layer}.' and '{layer}.*'." if plain else "Correct the exclusions."),
        )

    towers = tuple(f"{name}." for name in shapes.family.other_modules if "mtp" not in name)
    others = [
        replace(routers[0], name=module, engine_name=module)
        for name, tensor in (tensors.items() if towers and routers else ())
        if name.startswith(towers) and len(tensor.shape) == 2 and tensor.dtype in _PLAIN_TYPES
        if "emb" not in name and (module := name.removesuffix(".weight")) != name
    ]
    if names := [linear.name for linear in declared(others)]:
        report.warning(
            "not-excluded",
            f"{some(names)} is stored in BF16 but not excluded from quantization, so an engine may fail to "
            "load it. Add it to the exclusions.",
        )


def _report_routers(
    routers: list[Linear], sampler: Sampler | None, shapes: ModelShapes, report: Report
) -> None:
    # A router with a bias for its choice is no linear to ModelOpt, whose own checkpoints never exclude it.
    if not routers or any(tensor.name.endswith("e_score_correction_bias") for tensor in shapes.tensors):
        return
    vllm_fails = shapes.model_type in _QUANTIZED_ROUTERS_IN_VLLM
    report.add(
        "error" if vllm_fails and sampler and sampler.engine == "vllm" else "warning",
        "not-excluded",
        f"The checkpoint does not exclude {describe_linears(routers, shapes)} from quantization, though "
        f"routers stay in BF16. {'vLLM then fails' if vllm_fails else 'A reader that trusts it fails'} to "
        f"load them. Add names such as {routers[0].name} to the exclusions.",
    )
