"""Keeps the tensors that an engine joins into one parameter together, however they were bucketed.

Before 1.0, SGLang drops both halves of latent attention's first projection if they come in different calls.
vLLM's reload holds on to a part until the others come, by when the sender may have reused its memory.
"""

from collections import defaultdict

import torch
from torch import Tensor

from megatron_nvfp4.serving.parameter_map import ParameterMap


class JoinedParts:
    def __init__(self, parameter_map: ParameterMap) -> None:
        parameters = defaultdict(list)
        for held in parameter_map.all:
            if not held.ours:
                parameters[held.module, held.attribute].append(held.region.name)
        groups = (tuple(dict.fromkeys(names)) for names in parameters.values())
        self._groups = {name: group for group in groups for name in group}
        self._waiting: dict[str, Tensor] = {}
        self._copied: dict[str, torch.cuda.Event] = {}

    def add(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """What the engine's loader can have now: a whole parameter's tensors, or none."""
        group = self._groups.get(name, (name,))
        if any(other != name and other not in self._waiting for other in group):
            self._waiting[name] = tensor.clone()
            if tensor.is_cuda:
                self._copied[name] = torch.cuda.current_stream(tensor.device).record_event()
            return []
        self._waiting[name] = tensor
        # NeMo-RL loads each bucket on another CUDA stream than the last.
        for part in self._copied.keys() & group:
            stream = torch.cuda.current_stream(self._waiting[part].device)
            stream.wait_event(self._copied.pop(part))
            self._waiting[part].record_stream(stream)
        return [(part, self._waiting.pop(part)) for part in group]

    def finish(self) -> list[str]:
        """What was wrong since the last call."""
        waiting, self._waiting, self._copied = self._waiting, {}, {}
        return [f"{name} came without the rest of the engine's parameter" for name in waiting]
