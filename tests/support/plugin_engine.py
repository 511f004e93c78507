"""An engine of the plugin's real receivers, one thread a rank, around bare parameters that compute nothing.

Experts are split among the ranks, attention's projections by rows and columns, and the vocabulary by rows.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from torch import nn

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.engines.http import Server
from megatron_nvfp4.engines.plugin import Plugin
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.serving.parameter_map import ParameterMap, _parameters
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.transfer.manifest import whole_tensors
from megatron_nvfp4.transfer.receiver import Receiver


class Rank:
    def __init__(self, served, rank, ranks, device):
        self.rank, self.refuses = rank, False
        model = bare_model(served, rank, ranks).to(device)
        self.parameter_map = ParameterMap(model, served, lambda module: (rank, ranks))
        self.receiver = Receiver(self.parameter_map, served.forward_numerics, self)

    def before_writing(self):
        self.refuses = True

    def after_writing(self):
        pass

    def release(self):
        self.refuses = False


class PluginEngine(Engine):
    """`intercept(request, forward)` stands between the sync and the ranks."""

    def __init__(self, config, recipe, ranks=1, *, sender=0, folder=None, device="cpu", timeout=60):
        shapes = describe_model(config)
        self._served = ServedModel(shapes, plan_model(recipe, shapes))
        self._size, self._sender, self._folder, self._device = ranks, sender, folder, device
        self._server = Server("The engine", "http://127.0.0.1:9", timeout)  # only its name and address serve
        self.intercept = lambda request, forward: forward(request)
        self.restart()

    def restart(self):
        self.ranks = [Rank(self._served, rank, self._size, self._device) for rank in range(self._size)]
        self.paused, self.version, self.log = False, None, []

    def contents(self):
        return contents_of([rank.parameter_map for rank in self.ranks])

    def senders(self, index, engines, ranks):
        return [self._sender]

    def connect(self, manifest):
        self.plugin = Plugin(self._server, self._ask, self._folder)
        self.plugin.connect(manifest, {})
        return "digest"

    def begin(self):
        self.paused = True
        self.log.append("pause")

    def send(self, filled):
        raise AssertionError("An engine with the plugin is sent no buckets.")

    def finish(self, probe):
        pass

    def publish(self, version):
        self.version = version
        self.plugin.accept()
        self.paused = False

    def halt(self):
        self.paused = True

    def close(self):
        pass

    def _ask(self, request, timeout):
        return self.intercept(json.loads(json.dumps(request)), self._forward)

    def _forward(self, request):
        self.log.append(request["action"])
        with ThreadPoolExecutor(self._size) as pool:
            answers = list(pool.map(lambda rank: rank.receiver.handle(request), self.ranks))
        assert self.paused or request["action"] != "commit", "a serving engine was written to"
        return json.loads(json.dumps(answers))


def contents_of(parameter_maps):
    """As `cases.as_bytes` gives a checkpoint's, but only the bytes."""
    wholes = parameter_maps[0].wholes
    stacks = {name: torch.zeros(whole.shape, dtype=torch.uint8) for name, whole in wholes.items()}
    for held in (held for parameter_map in parameter_maps for held in parameter_map.all):
        stacks[held.region.name][held.region.within(wholes[held.region.name])] = held.read().cpu()
    return {
        name.replace(EXPERT, str(expert)): data.numpy().tobytes()
        for name, stack in stacks.items()
        for expert, data in enumerate(stack)
    }


def bare_model(served, rank, ranks):
    wholes, model = whole_tensors(served.plan, served.shapes), nn.Module()
    for path, names, stacked, _ in _parameters(served, built=()):
        *owners, attribute = path.split(".")
        module = model
        for owner in owners:
            if not hasattr(module, owner):
                module.add_module(owner, nn.Module())
            module = getattr(module, owner)
        dtype, sizes = getattr(torch, wholes[names[0]].dtype), [wholes[name].shape[1] for name in names]
        experts, _, width = wholes[names[0]].shape
        if owners[-1] == "qkv_proj" and min(sizes) > 1:
            sizes = module.output_partition_sizes = [size // ranks for size in sizes]
        elif owners[-1] == "o_proj" and attribute in ("weight", "weight_scale"):
            width //= ranks
        elif owners[-1] in ("embed_tokens", "lm_head"):
            share = -(-sizes[0] // ranks)
            module.shard_indices = SimpleNamespace(
                org_vocab_start_index=rank * share, org_vocab_end_index=min((rank + 1) * share, sizes[0])
            )
            sizes = [share]
        shape = (*[experts // ranks] * stacked, sum(sizes), width // dtype.itemsize)
        module.register_parameter(attribute, nn.Parameter(torch.zeros(shape, dtype=dtype), False))
    return model
