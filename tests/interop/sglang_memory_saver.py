"""Stands in for torch_memory_saver, which needs a GPU: releasing the weights spoils them."""

import gc
import sys

import torch
from sglang.srt.utils import torch_memory_saver_adapter as adapters


class Spoiling(adapters._TorchMemorySaverAdapterNoop):
    def pause(self, tag):
        for one in gc.get_objects() if tag == "weights" else ():
            if issubclass(type(one), torch.nn.Parameter):
                one.data.fill_(1)


def install():
    if "--enable-memory-saver" in sys.argv:
        adapters.TorchMemorySaverAdapter.create = lambda enable: Spoiling()
    torch.get_device_module = lambda device=None: torch.cpu  # which it waits for after releasing
