"""vLLM's real configuration, plugin loading, model, weight loader and routes, in one process on a CPU.

Its engine and attention need compiled kernels, so nothing is generated: /experts runs one layer's experts.
Run by `readers_python()` with a listening socket's descriptor and vLLM's flags.
"""

import socket
import sys

import torch
import uvicorn
from fastapi import FastAPI
from vllm.config import set_current_vllm_config
from vllm.entrypoints.rl.online.api_router import router as rl_routes
from vllm.entrypoints.serve.dev.rpc.api_router import router as rpc_routes
from vllm.entrypoints.serve.dev.server_info.api_router import router as info_routes
from vllm.utils.import_utils import resolve_obj_by_qualname

from tests.interop.vllm_model import build

config, model = build(sys.argv[2:])


class Engine(resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)):
    vllm_config, paused, version = config, False, "default"

    def get_model(self):
        return model

    async def collective_rpc(self, method, timeout, args, kwargs):
        with set_current_vllm_config(config):
            return [getattr(self, method)(*args, **kwargs)]

    async def pause_generation(self, mode, clear_cache):
        assert clear_cache
        self.paused = True

    async def resume_generation(self):
        self.paused = False

    async def update_weight_version(self, version):
        self.version = version

    async def get_weight_version(self):
        return self.version


app = FastAPI()
app.include_router(rl_routes)
app.include_router(rpc_routes)
app.include_router(info_routes)
app.state.vllm_config = config
app.state.engine_client = engine = Engine()
app.get("/health")(lambda: None)


@app.post("/experts")
def experts(body: dict):
    layer = model.model.layers[body["layer"]].mlp.experts.routed_experts
    x, probs, chosen = (torch.tensor(body[name]) for name in ("x", "probs", "chosen"))
    return [layer.forward_modular(x.bfloat16(), probs, chosen).tolist(), engine.paused, engine.version]


uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
