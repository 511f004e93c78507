"""DeepSeek's attention, in which all heads share one latent and one rotated key for each token.

A sampler caches only those, and folds the weights that would widen them into queries and results. That
rounds otherwise than widening does, so the trainer's forward does the same. Its backward widens.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from megatron_nvfp4.decoder.attention import Batch
from megatron_nvfp4.numerics.bitwise import operators
from megatron_nvfp4.numerics.bitwise.attention import attend
from megatron_nvfp4.numerics.bitwise.autograd import with_gradient_of
from megatron_nvfp4.numerics.bitwise.dense import require_bf16
from megatron_nvfp4.numerics.bitwise.rotary import Rotary, rotate


def latent_attention(
    query: Tensor, latent: Tensor, key: Tensor, up: Tensor,
    batch: Batch, layer: int, rotary: Rotary, scale: float,
) -> Tensor:  # fmt: skip
    """[rows, heads * value width]. `query` is [rows, heads, width], and its last columns are rotated.

    `latent`, after its norm, and `key` are [rows, width]. `up` has each head's key rows, then its value rows.
    """
    require_bf16(query, latent, key, up)
    (_, heads, width), rank, whole = query.shape, latent.shape[1], batch.sequences.whole
    fixed, turning = query.split([width - rotary.width, rotary.width], 2)
    table = rotary.table(batch.longest, query.device)
    turned, key = rotate(turning, key[:, None], table, batch.positions, rotary.interleaved)
    (cached,) = batch.cache(layer, torch.cat([latent[:, None], key], 2))

    def folded(fixed: Tensor, turned: Tensor, cached: Tensor, up: Tensor) -> Tensor:
        to_keys, to_values = up.unflatten(0, (heads, -1)).tensor_split([fixed.shape[2]], 1)
        query = torch.cat([operators.head_product(fixed, to_keys.mT), turned], 2)
        mixed = attend(query, cached, cached[..., :rank], replace(batch.sequences, whole=None), scale)
        return operators.head_product(mixed, to_values)

    def widened(fixed: Tensor, turned: Tensor, cached: Tensor, up: Tensor) -> Tensor:
        assert whole is not None
        keys, values = (
            linear(cached[:, 0, :rank], up).unflatten(1, (heads, -1)).tensor_split([fixed.shape[2]], 2)
        )
        keys = torch.cat([keys, cached[..., rank:].expand(-1, heads, -1)], 2)
        return whole.attend(torch.cat([fixed, turned], 2), keys, values, scale)

    return with_gradient_of(widened, folded, fixed, turned, cached, up).flatten(1)
