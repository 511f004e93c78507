"""A sampler's whole layer of routed experts at Qwen3-30B-A3B's size, sorting, gathering and adding included.

The baselines are BF16: SGLang's Triton `fused_moe` with its tuned settings, where SGLang is installed, and
PyTorch's grouped GEMM between this package's routing kernels. SGLang's Marlin kernels are timed too; they
read the same 4-bit weights, but leave activations in BF16. So is its `fused_moe` in block FP8, with which
each of our layers is also compared. SGLang logs whether it has tuned settings for that on the GPU at hand.
All run under CUDA graphs.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.block_fp8 import BLOCK, encode_fp8
from benchmarks.expert_block import (
    EXPERTS,
    HIDDEN,
    ROUTINGS,
    TOP,
    WIDTH,
    as_graph,
    baseline,
    normal,
    random_stacks,
)
from benchmarks.measure import TOKENS, WEIGHTS, Report, gpu_name, race
from megatron_nvfp4.numerics import MXFP8, operators
from megatron_nvfp4.numerics.quantizer import quantize_experts
from megatron_nvfp4.numerics.routing import routed_experts
from megatron_nvfp4.packing.pack import pack

TOKEN_COUNTS = 1, 16, 64, 256, 512, 4096, 16384
OURS = {"nvfp4-rl": (WEIGHTS, TOKENS), "nvfp4-w4a16": (WEIGHTS, None), "mxfp8": (MXFP8(), MXFP8())}
FP8 = "SGLang's FP8 fused_moe"


def grouped_gemm(fc1, fc2, x, chosen, probs):
    counts, tokens, row_probs, rows = operators.sort_by_expert(chosen, probs, EXPERTS)
    offsets = counts[:-1].cumsum(0, dtype=torch.int32)
    return operators.add_rows(baseline(x.index_select(0, tokens), fc1, fc2, offsets, row_probs), rows)


def sglang(stacks):
    """In BF16, and in FP8."""
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import ServerArgs

    publish(ServerArgs(model_path="dummy"), role="scheduler")
    fused_moe.get_parallel = lambda: SimpleNamespace(tp_group=None)  # there are no process groups here

    def layer(weights, x, chosen, probs, **options):
        return fused_moe.fused_experts_impl(x, *weights, probs, chosen, filter_expert=False, **options)

    codes, (fc1_scales, fc2_scales) = zip(*map(encode_fp8, stacks), strict=True)
    return partial(layer, stacks), partial(
        layer, codes, use_fp8_w8a8=True, w1_scale=fc1_scales, w2_scale=fc2_scales, block_shape=[BLOCK, BLOCK]
    )


def marlin(stacks):
    from sglang.srt.layers.moe.fused_moe_triton.fused_marlin_moe import fused_marlin_moe
    from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_nvfp4_layer_for_marlin

    layer = SimpleNamespace(
        moe_runner_config=SimpleNamespace(is_gated=True),
        intermediate_size_per_partition=WIDTH,
        params_dtype=torch.bfloat16,
    )
    for name, stack in zip(("w13", "w2"), stacks, strict=True):
        vars(layer).update({f"{name}_{field}": value for field, value in pack(stack, WEIGHTS).items()})
    prepare_moe_nvfp4_layer_for_marlin(layer, WEIGHTS.block_size)
    return lambda x, chosen, probs: fused_marlin_moe(
        x, layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale,
        gating_output=probs, topk_weights=probs, topk_ids=chosen, workspace=layer.workspace, num_bits=4,
        w1_global_scale=layer.w13_weight_scale_2, w2_global_scale=layer.w2_weight_scale_2,
    )  # fmt: skip


def ours(stacks, weights, activations):
    packed = [quantize_experts(stack.unbind(), weights) for stack in stacks]
    return lambda *inputs: routed_experts(*inputs, *packed, activations, activations)


def layers(with_marlin=True):
    """The BF16 baselines, and the quantized layers."""
    stacks = random_stacks()
    baselines = {"BF16 grouped GEMM": partial(grouped_gemm, *stacks)}
    quantized = {name: ours(stacks, *formats) for name, formats in OURS.items()}
    if find_spec("sglang"):
        baselines["SGLang's BF16 fused_moe"], quantized[FP8] = sglang(stacks)
        if with_marlin:
            quantized["SGLang's Marlin W4A16"] = marlin(stacks)
    return baselines, quantized


def batch(tokens):
    probs, chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP)
    return normal(tokens, HIDDEN), chosen.int(), probs / TOP


def batches_of(tokens):
    return [batch(tokens) for _ in range(ROUTINGS if tokens < 4096 else 2)]


def graph(layer, batches):
    return as_graph(lambda: [len(layer(*one)) for one in batches])


def compare(report, baselines, quantized, tokens):
    batches = batches_of(tokens)
    contenders, expected = baselines | quantized, quantized["mxfp8"](*batches[0]).float()
    for name, layer in contenders.items():
        if not (layer(*batches[0]) - expected).norm() < 0.3 * expected.norm():
            raise SystemExit(f"{name} computes another function.")

    ms = race({name: graph(layer, batches) for name, layer in contenders.items()}, calls=2)
    fastest = min(baselines, key=ms.get)
    pairs = [(name, fastest) for name in ms if name != fastest] + [(name, FP8) for name in OURS if FP8 in ms]
    for name, against in pairs:
        work = f"{tokens} token{'s' * (tokens > 1)}, {name}"
        report.add("Whole layer", work, ms[name] / len(batches), against, ms[against] / len(batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--no-marlin", action="store_true", help="it takes minutes to compile")
    arguments = parser.parse_args()
    report = Report(gpu_name(), arguments.json)
    torch.manual_seed(0)
    contenders = layers(not arguments.no_marlin)
    for tokens in TOKEN_COUNTS:
        compare(report, *contenders, tokens)


if __name__ == "__main__":
    main()
