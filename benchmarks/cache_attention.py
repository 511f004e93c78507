"""Bitwise mode's attention to a BF16, an 8-bit and a 4-bit cache, with Qwen3-30B-A3B's heads.

It times one layer's decoding step under a CUDA graph, and one prefill. Every sequence has 4,096 tokens, which
lie among the others' as decoding leaves them.
"""

from functools import partial

import torch

from benchmarks.expert_block import as_graph, normal
from benchmarks.measure import TOKENS, Report, gpu_name, race
from megatron_nvfp4.formats import MXFP8, CacheFormat
from megatron_nvfp4.numerics.bitwise.attention import Sequences, attend, attend_packed, spans_of
from megatron_nvfp4.numerics.cache_rows import pack

HEADS, GROUPS, WIDTH, LENGTH = 32, 4, 128, 4096
FORMATS = {"MXFP8": CacheFormat(MXFP8(), MXFP8()), "NVFP4": CacheFormat(TOKENS, TOKENS)}


def caches(tokens):
    """For each format, the function that attends to it."""
    key, value = normal(2, tokens, GROUPS, WIDTH)
    found = {"BF16": lambda query, *rest: attend(query, key, value, *rest)}
    for name, fmt in FORMATS.items():
        rows = pack(normal(tokens, HEADS, WIDTH), key, value, fmt)
        found[name] = lambda query, *rest, own=(rows, fmt): attend_packed(query, *own, *rest)
    return found


def compare(report, count, queries):
    each = torch.arange(count, device="cuda")
    slots = torch.arange(LENGTH * count, device="cuda").int().view(LENGTH, count).T.contiguous()
    spans = spans_of(each * queries, each * 0 + queries, each, each * 0 + LENGTH)
    batch = normal(count * queries, HEADS, WIDTH), Sequences(spans, queries, slots=slots), WIDTH**-0.5
    ms = race({name: as_graph(partial(call, *batch)) for name, call in caches(slots.numel()).items()})
    for name in FORMATS:
        report.add(f"{count} sequences of {queries} new tokens", name, ms[name], "BF16", ms["BF16"])


def main():
    report = Report(gpu_name(), None)
    for count, queries in ((1, 1), (8, 1), (180, 1), (1, LENGTH)):
        compare(report, count, queries)


if __name__ == "__main__":
    main()
