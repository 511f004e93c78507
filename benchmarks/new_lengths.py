"""What a sequence length that attention has not seen before costs, forward and backward, on a GPU.

python -m benchmarks.new_lengths
"""

import statistics
import time
from functools import partial
from itertools import count

import torch
from torch.nn.functional import scaled_dot_product_attention

from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.models.parallelism import Parallelism
from megatron_nvfp4.trainer.ranks import megatron_ranks
from megatron_nvfp4.trainer.sequences import SequenceLayout
from tests.support.models import megatron_model


def pytorch_s_choice(query, key, value):
    tensors = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
    return scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)


def the_trainer_s(attention, packed, query, key, value):
    """`packed` is what the run's config asks for."""
    layout = SequenceLayout.of([len(query)], packed).packing
    tensors = (tensor[:, 0] if layout else tensor for tensor in (query, key, value))
    mask = attention.attn_mask_type
    return attention.core_attention(*tensors, None, attn_mask_type=mask, packed_seq_params=layout)


def milliseconds(attend, length):
    tensors = [torch.randn(length, 1, heads, 128).bfloat16().cuda().requires_grad_() for heads in (32, 4, 4)]
    torch.cuda.synchronize()
    started = time.perf_counter()
    attend(*tensors).sum().backward()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started)


def main():
    small = {"num_hidden_layers": 1, "num_experts": 8, "vocab_size": 128}
    with megatron_ranks(Parallelism(), seed=0):
        [model] = megatron_model(read_model_config("configs/models/qwen3-30b-a3b.json") | small)
        attention = model.decoder.layers[0].self_attention
        print(torch.cuda.get_device_name(), type(attention.core_attention).__name__)
        unseen = count(4001, 19)
        for name, attend in {
            "PyTorch's choice": pytorch_s_choice,
            "trainer, padded": partial(the_trainer_s, attention, False),
            "trainer, packed": partial(the_trainer_s, attention, True),
        }.items():
            lengths = [next(unseen) for _ in range(7)]
            new, known = (statistics.median(milliseconds(attend, n) for n in lengths) for _ in range(2))
            print(f"{name}: {new:.1f} ms for a new length, {known:.1f} ms for a known one")


if __name__ == "__main__":
    main()
