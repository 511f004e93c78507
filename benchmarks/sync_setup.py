"""What the two sync benchmarks share."""

import torch
from transformers import AutoConfig

from megatron_nvfp4.engines.base import Engine
from megatron_nvfp4.models.architecture import architecture_of
from megatron_nvfp4.trainer.build.model import build_chunks


def unfilled_model(config, parallel):
    return build_chunks(architecture_of(AutoConfig.for_model(**config)), parallel)


def random_model(config, parallel):
    chunks = unfilled_model(config, parallel)
    with torch.no_grad():
        for parameter in chunks[0].parameters():
            parameter.normal_(std=0.02)
    return chunks


class Sink(Engine):
    """Takes each finished bucket on rank 0 and drops it, after showing it to `inspect`."""

    inspect = None

    def senders(self, index, engines, ranks):
        return [0]

    def connect(self, manifest):
        return "none"

    def send(self, filled):
        if self.inspect:
            self.inspect(filled)

    begin = finish = publish = halt = close = lambda *_: None
