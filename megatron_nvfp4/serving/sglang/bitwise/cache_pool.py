"""SGLang's pool of keys and values, with packed rows for the layers whose cache the recipe quantizes."""

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.constants import GPU_MEMORY_TYPE_KV_CACHE
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.formats import CacheFormat


class PackedPool(MHATokenToKVPool):
    """SGLang's allocator and prefix cache only hand out its rows, and never look into them."""

    def __init__(self, formats: Mapping[int, CacheFormat], *arguments: Any, **options: Any) -> None:
        if options.get("post_capture_active"):
            raise InputError(
                "A quantized kv_cache must be sized before graphs are captured. Unset "
                "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING."
            )
        self._formats = formats
        super().__init__(*arguments, **options, kv_cache_layout="nhd")

    def packed_rows(self, layer: int) -> Tensor:
        return self.k_buffer[layer].view(torch.uint8)

    def _create_buffers_normal(self) -> None:
        """A packed layer's keys and values share its `k_buffer`. SGLang still reads the other's width."""
        self.k_buffer, self.v_buffer = [], []
        lines, options = self.size + self.page_size, {"dtype": self.store_dtype, "device": self.device}
        with self.memory_saver_adapter.region(GPU_MEMORY_TYPE_KV_CACHE):
            for fmt in map(self._formats.get, range(self.layer_num)):
                width = fmt.row_bytes(self.head_dim) // self.store_dtype.itemsize if fmt else self.head_dim
                self.k_buffer.append(torch.zeros(lines, self.head_num, width, **options))
                self.v_buffer.append(
                    torch.zeros(lines, 0 if fmt else self.head_num, self.v_head_dim, **options)
                )
