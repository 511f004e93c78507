"""Observes a model's quantized linears in a form that does not depend on the parallel layout."""

import torch

from megatron_nvfp4.models import describe_model
from megatron_nvfp4.trainer.quantize.weight_quantizer import packed_weights
from megatron_nvfp4.trainer.ranks import gather_from_all
from megatron_nvfp4.trainer.shards import local_shards

EVERYTHING = """
extends: nvfp4-rl
precisions:
  tiles: {format: nvfp4, activations: per_tensor, weight_block: 16x16, backward: high_precision}
  eight: {format: mxfp8}
rules:
  - {layers: 0-1, precision: nvfp4}
  - {layers: 2, precision: tiles}
  - {layers: 3, modules: [routed_experts, attention], precision: eight}
"""
ROWS = 8


def probe(shard, index, expert):
    """One matrix's output and gradients on fixed operands, put together again across its ranks."""
    weight, ranks = shard.tensors[index], shard.group.size() if shard.group else 1
    rank, column = shard.group.rank() if shard.group else 0, shard.weight.role.endswith(("fc1", "qkv"))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, 1, weight.shape[1] * (1 if column else ranks), generator=generator).bfloat16()
    x[3, 0, -1] = 50  # an outlier that only the last rank sees
    grad = torch.randn(weight.shape[0] * (ranks if column else 1), ROWS, generator=generator).bfloat16()
    grad = (shard.cut(grad) if column else grad).T[:, None]
    # Sequence parallelism splits the rows outside the linears; experts leave that to their dispatcher.
    by_rows = expert is None and ranks > 1
    x = (x.chunk(ranks)[rank] if by_rows else x) if column else x.chunk(ranks, -1)[rank]
    grad = grad.chunk(ranks)[rank] if by_rows and not column else grad
    x = x.clone().requires_grad_()
    if hasattr(shard.linears[0], "num_gemms"):
        out = shard.linears[0](x[:, 0], [ROWS * (other == index) for other in range(len(shard.tensors))])[0][
            :, None
        ]
    else:
        out = shard.linears[index](x)[0]
    grad_x, grad_weight = torch.autograd.grad(out, (x, weight), grad)

    def parts(local):
        return (
            gather_from_all(local.detach().float(), shard.group) if shard.group else [local.detach().float()]
        )

    combine = torch.cat if by_rows else sum
    if column:
        return (
            shard.join([part[:, 0].T for part in parts(out)]),
            combine(parts(grad_x)),
            shard.join(parts(grad_weight)),
        )
    return combine(parts(out)), torch.cat(parts(grad_x), -1), shard.join(parts(grad_weight))


def probe_linears(chunks, plan, config):
    """For each matrix on this rank: its whole packed bytes, its amax, and its output and gradients."""
    found = {}
    for shard in local_shards(chunks, describe_model(config)):
        if not shard.linears or not plan.precision(shard.weight.layer, shard.weight.role).quantized:
            continue
        stacks = [packed_weights(linear, linear.numerics) for linear in shard.linears]
        packed = [(stack, row) for stack in stacks for row in range(len(stack.codes))]
        for index, expert in enumerate(shard.weight.experts or [None]):
            stack, row = packed[index]
            local = (stack.codes[row], stack.scales[row])
            whole = [
                shard.join(gather_from_all(part, shard.group) if shard.group else [part]) for part in local
            ]
            amax = None if stack.amax is None else stack.amax[row].item()
            found[str(shard.weight), expert] = (whole, amax, probe(shard, index, expert))
    return found


def assert_same_linears(found, expected):
    for key, (packed, amax, products) in found.items():
        assert all(map(torch.equal, packed, expected[key][0])), key
        assert amax == expected[key][1], key
        for got, wanted in zip(products, expected[key][2], strict=True):
            assert (got - wanted).norm() < 2**-7 * wanted.norm(), key  # each shard rounds its part to BF16
