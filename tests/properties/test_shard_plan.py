"""The shard plan and its buckets, on more ranks than the tests can start, against Qwen3-MoE by hand."""

import math
from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_nvfp4 import InputError
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.weight_names import WeightId
from megatron_nvfp4.sync.shard_plan import ShardInfo, plan_blocks
from megatron_nvfp4.transfer.buckets import buffer_sizes, fill_buckets

HEAD, HEADS = 8, 4
SPLITS = st.sampled_from([1, 2, 4])


@st.composite
def jobs(draw):
    job = SimpleNamespace(tp=draw(SPLITS), ep=draw(st.integers(1, 3)), pp=draw(st.integers(1, 3)))
    job.etp = draw(SPLITS.filter(lambda ranks: ranks <= job.tp))
    job.layers, job.experts = job.pp * draw(st.integers(1, 3)), job.ep * draw(st.integers(1, 4))
    job.hidden, job.width = 32 * draw(st.integers(1, 3)), 32 * job.etp * draw(st.integers(1, 2))
    job.vocabulary, job.tied = draw(st.integers(1, 300)), draw(st.booleans())
    job.recipe = draw(st.sampled_from(["nvfp4-rl", "mxfp8", "bf16"]))
    ranks = list(product(range(job.pp), range(job.tp * job.ep)))
    job.shard_infos = [held_by(job, *place) for place in draw(st.permutations(ranks))]
    return job


def held_by(job, stage, rank):
    """As Megatron splits a model. Stages take layers in turn, as with virtual stages."""
    hidden, dense, expert = job.hidden, (rank % job.tp, job.tp), (rank % job.etp, job.etp)
    each = job.experts // job.ep
    experts = range(first := rank // job.etp % job.ep * each, first + each)
    padded = (math.ceil(job.vocabulary / job.tp), hidden)
    held = [ShardInfo(WeightId("embedding"), padded, -2, *dense)] if stage == 0 else []
    if stage == job.pp - 1:
        held += [ShardInfo(WeightId("final_norm"), (hidden,), None, 0, 1)]
        held += [] if job.tied else [ShardInfo(WeightId("head"), padded, -2, *dense)]
    whole = {"attention_norm": (hidden,), "mlp_norm": (hidden,), "q_norm": (HEAD,), "k_norm": (HEAD,)}
    whole["router"], inner, width = (job.experts, hidden), HEADS * HEAD // job.tp, job.width // job.etp
    for layer in range(stage, job.layers, job.pp):
        held += [ShardInfo(WeightId(role, layer), shape, None, 0, 1) for role, shape in whole.items()]
        held += [
            ShardInfo(WeightId("attention.qkv", layer), (3 * inner, hidden), -2, *dense),
            ShardInfo(WeightId("attention.proj", layer), (hidden, inner), -1, *dense),
            ShardInfo(WeightId("routed_experts.fc1", layer, experts), (2 * width, hidden), -2, *expert),
            ShardInfo(WeightId("routed_experts.fc2", layer, experts), (hidden, width), -1, *expert),
        ]
    return held


def checkpoint_of(job):
    """The type and shape of each tensor, as docs/sync-and-export.md gives them."""
    hidden, packed = job.hidden, {}
    plain = {"model.embed_tokens": (job.vocabulary, hidden), "model.norm": (hidden,)}
    plain |= {} if job.tied else {"lm_head": (job.vocabulary, hidden)}
    for layer in range(job.layers):
        modules = {f"self_attn.{kind}_proj": (HEADS * HEAD, hidden) for kind in "qkv"}
        modules |= {f"self_attn.{kind}_norm": (HEAD,) for kind in "qk"}
        modules |= {f"{kind}_layernorm": (hidden,) for kind in ("input", "post_attention")}
        modules |= {"self_attn.o_proj": (hidden, HEADS * HEAD), "mlp.gate": (job.experts, hidden)}
        plain |= {f"model.layers.{layer}.{name}": shape for name, shape in modules.items()}
        in_tail = 100 * (job.layers - 1 - layer) < 15 * job.layers
        for expert, kind in product(range(job.experts), ("gate", "up", "down")):
            shape = (hidden, job.width) if kind == "down" else (job.width, hidden)
            name = f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj"
            (plain if in_tail or job.recipe == "bf16" else packed)[name] = shape
    tensors = {f"{name}.weight": (torch.bfloat16, shape) for name, shape in plain.items()}
    for name, (rows, columns) in packed.items():
        if job.recipe == "mxfp8":
            tensors[f"{name}.weight"] = torch.float8_e4m3fn, (rows, columns)
            tensors[f"{name}.weight_scale"] = torch.uint8, (rows, columns // 32)
        else:
            tensors[f"{name}.weight"] = torch.uint8, (rows, columns // 2)
            tensors[f"{name}.weight_scale"] = torch.float8_e4m3fn, (rows, columns // 16)
            tensors[f"{name}.weight_scale_2"] = tensors[f"{name}.input_scale"] = torch.float32, ()
    return tensors


def blocks_of(job, shard_infos):
    config = {"model_type": "qwen3_moe", "vocab_size": job.vocabulary, "tie_word_embeddings": job.tied}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": HEAD}
    config |= {"num_hidden_layers": job.layers, "hidden_size": job.hidden, "intermediate_size": 64}
    shapes = describe_model(config | {"num_experts": job.experts, "moe_intermediate_size": job.width})
    return plan_blocks(shard_infos, plan_model(job.recipe, shapes), shapes)


@pytest.mark.filterwarnings("ignore::megatron_nvfp4.recipe.RecipeWarning")
@given(jobs(), st.integers(0, 20).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1))), st.data())
def test_every_tensor_is_sent_once_by_a_rank_that_holds_it(job, most_bytes, data):
    blocks, holders = blocks_of(job, job.shard_infos), {}
    for rank, held in enumerate(job.shard_infos):
        for info in held:
            holders.setdefault((info.weight, info.index), []).append(rank)
    owners = {(block.weight, index): rank for block in blocks for index, rank in enumerate(block.owners)}
    assert owners == {shard: min(ranks) for shard, ranks in holders.items()}

    buckets = fill_buckets(blocks, most_bytes)
    entries, expected = [entry for bucket in buckets for entry in bucket.entries], checkpoint_of(job)
    assert len(entries) == len(expected)
    assert {entry.name: (entry.dtype, entry.shape) for entry in entries} == expected
    places = [place for bucket in buckets for block in bucket.blocks for place in block.matrices]
    assert places == list(range(len(places)))
    for bucket in buckets:
        assert bucket.nbytes <= most_bytes or [len(block.matrices) for block in bucket.blocks] == [1]
        sizes = [math.prod(entry.shape) * entry.dtype.itemsize for entry in bucket.entries]
        assert [entry.stop - entry.start for entry in bucket.entries] == sizes and sum(sizes) == bucket.nbytes
        assert all(entry.start % entry.dtype.itemsize == 0 for entry in bucket.entries)
        assert bucket.entries[0].start == 0 and all(a.stop == b.start for a, b in pairwise(bucket.entries))

    lost = data.draw(st.sampled_from(list(holders)))
    with pytest.raises(InputError, match=r"No rank holds|The ranks hold"):
        blocks_of(job, [[one for one in held if (one.weight, one.index) != lost] for held in job.shard_infos])


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 1000))
def test_as_many_buffers_as_the_budget_allows(sizes, budget):
    def needed(count):
        buffers = [0] * count
        for index, size in enumerate(sizes):
            buffers[index % count] = max(buffers[index % count], size)
        return buffers

    allowed = [count for count in range(1, len(sizes) + 1) if count <= 2 or sum(needed(count)) <= budget]
    assert buffer_sizes([SimpleNamespace(nbytes=size) for size in sizes], budget) == needed(max(allowed))
