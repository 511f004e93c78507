"""vLLM's real model in bitwise mode on a CPU, without its scheduler and its sampler.

Run by `readers_python()` on each rank, with a folder and the rank. The folder's `request.json` has the tokens
and, for each model, vLLM's flags. Rank 0 writes the logits of every token to `logits.safetensors`.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.model_executor.model_loader import get_model
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

BLOCK = 16
TABLE = torch.tensor([[5, 2, 6], [3, 1, 4]], dtype=torch.int32)
# For each step, the end of each sequence's tokens: chunks of prefills, both kinds together, and decoding.
ENDS = [(20, 3), (37, 4), (38, 38), (39, 39), (40, 40)]


@torch.no_grad()
def logits_of(model, config, tokens, heads_first):
    layers, known, outputs = list(config.compilation_config.static_forward_context.values()), (0, 0), ([], [])
    layers = [layer for layer in layers if hasattr(layer, "get_attn_backend")]
    names, is_latent = [one.layer_name for one in layers], config.model_config.use_mla
    for layer in layers:
        shape = (layer.num_kv_heads, BLOCK) if heads_first else (BLOCK, layer.num_kv_heads)
        cache = torch.full((7, *shape, layer.head_size * (2 - is_latent)), torch.nan, dtype=torch.bfloat16)
        layer.bind_kv_cache(cache if heads_first else cache.transpose(1, 2))
    for ends in ENDS:
        parts = list(map(torch.arange, known, ends))
        sizes, positions = list(map(len, parts)), torch.cat(parts)
        owners = torch.arange(2).repeat_interleave(torch.tensor(sizes))
        starts, lengths = torch.tensor([0, *sizes]).cumsum(0).int(), torch.tensor(ends).int()
        slots = TABLE[owners, positions // BLOCK] * BLOCK + positions % BLOCK
        batch = SimpleNamespace(
            query_start_loc=starts, seq_lens=lengths, block_table=TABLE, max_query_len=max(sizes)
        )
        if is_latent:
            common = CommonAttentionMetadata(
                starts, starts, lengths, 2, len(slots), max(sizes), max(ends), TABLE, slots,
                seq_lens_cpu_upper_bound=lengths,
            )  # fmt: skip
            spec = MLAAttentionSpec(
                block_size=BLOCK, num_kv_heads=1, head_size=layers[0].head_size, dtype=torch.bfloat16
            )
            batch = MLACommonMetadataBuilder(spec, names, config, torch.device("cpu")).build(0, common)
        with set_forward_context(
            dict.fromkeys(names, batch), config, slot_mapping=dict.fromkeys(names, slots)
        ):
            logits = model.compute_logits(model(tokens[owners, positions], positions))
        for own, part in zip(outputs, logits.split(sizes), strict=True):
            own.append(part)
        known = ends
    return torch.stack([torch.cat(own) for own in outputs])


folder, rank, found = Path(sys.argv[1]), int(sys.argv[2]), {}
request, parser = (
    json.loads((folder / "request.json").read_text()),
    EngineArgs.add_cli_args(FlexibleArgumentParser()),
)
for index, (name, flags) in enumerate(request["models"].items()):
    config = EngineArgs.from_cli_args(parser.parse_args(flags)).create_engine_config()
    with set_current_vllm_config(config):
        ranks = config.parallel_config.tensor_parallel_size
        init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
        ensure_model_parallel_initialized(ranks, 1)
        model = get_model(vllm_config=config)
        found[name] = logits_of(model, config, torch.tensor(request["tokens"]), index % 2)
        assert not model.megatron_nvfp4.parameter_map.problems, model.megatron_nvfp4.parameter_map.problems
if rank == 0:
    save_file(found, folder / "logits.safetensors")
