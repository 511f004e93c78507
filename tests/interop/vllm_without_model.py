"""vLLM's real routes, request classes and buffer unpacking, around no model: it has no NVFP4 on a CPU.

Run by `readers_python()` with a listening socket's descriptor and a folder. A file there takes the place of
NCCL, and received.safetensors gets what was unpacked. transformers computes the logprobs from those tensors.
"""

import asyncio
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import uvicorn
from fastapi import FastAPI
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.distributed.weight_transfer.packed_tensor import _Unpacker
from vllm.entrypoints.openai.completion import protocol
from vllm.entrypoints.rl.online.api_router import router
from vllm.logprobs import Logprob

FOLDER = Path(sys.argv[2])


class Worker:
    vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(world_size_across_dp=2))
    paused, version, received = False, "default", None

    async def init_weight_transfer_engine(self, request):
        self.settings = NCCLWeightTransferEngine.init_info_cls(**request.init_info)
        assert self.settings.packed and self.settings.world_size == self.settings.rank_offset + 2

    async def start_weight_update(self):
        assert self.paused and self.received is None
        self.received = {}

    async def update_weights(self, request):
        update = NCCLWeightTransferEngine.update_info_cls(**request.update_info)
        unpacker = _Unpacker(self.settings.packed_buffer_size_bytes, views=True)
        types = [getattr(torch, name) for name in update.dtype_names]
        unpacker.feed(update.names, zip(update.shapes, types, strict=True))
        for chunk in unpacker.layout:
            while not (FOLDER / "broadcast").exists():
                await asyncio.sleep(0.01)
            data = torch.frombuffer(bytearray((FOLDER / "broadcast").read_bytes()), dtype=torch.uint8)
            (FOLDER / "broadcast").unlink()
            assert len(data) == chunk.nbytes
            self.received |= {name: tensor.clone() for name, tensor in unpacker.unpack(data, chunk.pieces)}

    async def finish_weight_update(self, version):
        save_file(self.received, FOLDER / "received.safetensors")
        self.received, self.version = None, version or self.version

    async def pause_generation(self, mode, clear_cache):
        self.paused = True

    async def resume_generation(self):
        self.paused = False

    async def is_paused(self):
        return self.paused

    async def update_weight_version(self, version):
        self.version = version

    async def get_weight_version(self):
        return self.version


def received_model():
    """Decoded by the layout's definition alone."""
    stored, weights = load_file(FOLDER / "received.safetensors"), {}
    values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    for name, tensor in stored.items():
        if tensor.dtype == torch.uint8:
            codes = torch.stack([tensor & 15, tensor >> 4], -1).flatten(-2).long()
            scales = stored[f"{name}_scale"].float().repeat_interleave(16, -1) * stored[f"{name}_scale_2"]
            weights[name] = (values[codes] * scales).bfloat16()
        elif tensor.dtype == torch.bfloat16:
            weights[name] = tensor
    if (FOLDER / "loses_the_head").exists():
        weights["lm_head.weight"] = weights["lm_head.weight"].roll(1, 0)
    AutoConfig.from_pretrained(FOLDER).save_pretrained(FOLDER / "decoded")
    save_file(weights, FOLDER / "decoded" / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(FOLDER / "decoded", dtype=torch.bfloat16)


app = FastAPI()
app.include_router(router)
app.state.engine_client = Worker()
app.get("/health")(lambda: None)


@app.post("/v1/completions")
def complete(request: protocol.CompletionRequest):
    assert not app.state.engine_client.paused and not request.model_extra and request.prompt_logprobs == 0
    tokens = torch.tensor(request.prompt)
    logits = received_model()(tokens).logits[:, :-1].float()
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0].tolist()
    choices = [
        protocol.CompletionResponseChoice(
            index=index,
            text="",
            prompt_logprobs=[
                None,
                *({token: Logprob(value)} for token, value in zip(tokens[1:], row, strict=True)),
            ],
        )
        for index, (tokens, row) in enumerate(zip(request.prompt, logprobs, strict=True))
    ]
    return protocol.CompletionResponse(model="", choices=choices, usage=protocol.UsageInfo()).model_dump()


uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
