"""Stands in for torch_memory_saver, which needs a GPU: releasing the weights or the cache spoils them."""

import gc
import sys
from contextlib import nullcontext

import torch
from sglang.srt.utils import torch_memory_saver_adapter as adapters

IN_THE_CACHE = []


class NotingAllocations(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.empty, torch.zeros, torch.full):
            IN_THE_CACHE.append(result)
        return result


class Spoiling(adapters._TorchMemorySaverAdapterNoop):
    def region(self, tag, **_):
        return NotingAllocations() if tag == "kv_cache" else nullcontext()

    def resume(self, tag):
        for tensor in IN_THE_CACHE if tag == "kv_cache" else ():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 127)
        print(f"Resumed {tag}, with {len(IN_THE_CACHE)} tensors in the cache.", flush=True)

    def pause(self, tag):
        for one in gc.get_objects() if tag == "weights" else ():
            if issubclass(type(one), torch.nn.Parameter):
                one.data.fill_(1)


def install():
    if "--enable-memory-saver" in sys.argv:
        adapters.TorchMemorySaverAdapter.create = lambda enable: Spoiling()
    torch.get_device_module = lambda device=None: torch.cpu  # which it waits for after releasing
