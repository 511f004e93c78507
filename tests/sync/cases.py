"""What the tests of export and sync share."""

import json

import torch
from safetensors.torch import load_file, save_file

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.packing.modelopt import model_tensors


def tensors_in(folder):
    return {
        name: tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(file).items()
    }


def as_bytes(tensors):
    return {
        name: (tensor.dtype, tuple(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


def assert_same(found, expected):
    """Of two results of `as_bytes`."""
    assert found.keys() == expected.keys()
    assert not [name for name in expected if found[name] != expected[name]]


def random_tensors(config, dtype=torch.bfloat16):
    shapes = describe_model(config)
    return {
        name.format(expert=expert): torch.randn(shape).to(dtype)
        for name, shape in model_tensors(shapes)
        for expert in range(shapes.experts if "{" in name else 1)
    }


def stacked(tensors):
    """As transformers holds a Qwen MoE's experts."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for block in dict.fromkeys(name.partition(".experts.")[0] for name in tensors if ".experts." in name):
        experts = range(len(tensors[f"{block}.gate.weight"]))
        for name, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            rows = [
                [tensors[f"{block}.experts.{one}.{part}_proj.weight"] for part in parts] for one in experts
            ]
            result[f"{block}.experts.{name}"] = torch.stack([torch.cat(each) for each in rows])
    return result


def in_block_fp8(config, tensors, block=(32, 48)):
    """A config and tensors as DeepSeek stores them, with arbitrary scales."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            blocks = [-(-width // size) for width, size in zip(tensor.shape, block, strict=True)]
            result |= {
                name: (tensor * 16).to(torch.float8_e4m3fn),
                f"{name}_scale_inv": torch.rand(blocks) / 8,
            }
    return config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}, result


def save(folder, config, tensors):
    """Neighbours by name, such as gate and up, go to different files."""
    folder.mkdir()
    places = {name: f"part{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file(
            {name: tensors[name].contiguous() for name in tensors if places[name] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_recipe(folder, text):
    (folder / "mine.yaml").write_text(text)
    return folder / "mine.yaml"


@torch.no_grad()
def nudge(chunks, share=0.01, seed=0):
    """The same on every replica of a shard, as an optimizer's step is."""
    for tensor in (tensor for chunk in chunks for tensor in chunk.parameters()):
        chosen = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < share
        tensor[chosen.to(tensor.device)] *= 0.9


class Recorder(Engine):
    """Keeps what it is sent. `faults` holds a function to call at the start of a step, by the step's name."""

    def __init__(self, rank=0, check="none", **faults):
        self.rank, self.check, self.faults = rank, check, faults
        self.steps, self.received, self.addresses, self.sizes = [], {}, set(), []
        self.version = self.probe = None

    def senders(self, index, engines, ranks):
        return [self.rank]

    def connect(self, manifest):
        self._step("connect")
        return self.check

    def begin(self):
        self._step("begin")
        self.received = {}

    def send(self, filled):
        self._step("send")
        tensors = as_bytes(filled.tensors("cpu"))
        assert len(tensors) == len(filled.bucket.entries) and not tensors.keys() & self.received.keys()
        self.received |= tensors
        self.addresses.add(filled.data.data_ptr())
        self.sizes.append(filled.data.nbytes)

    def finish(self, probe):
        self._step("finish")
        self.probe = probe

    def publish(self, version):
        self._step("publish")
        self.version = version

    def halt(self):
        self._step("halt")

    def close(self):
        self._step("close")

    def _step(self, name):
        self.steps.append(name)
        self.faults.get(name, lambda: None)()
