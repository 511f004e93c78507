"""Takes SGLang's part in an update, on loopback, and keeps no weights. It starts at once and can hang."""

import json
import math
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import torch.distributed as dist

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.models.planning import precision_of

_SETTINGS = {"device": "cpu", "tp_size": 1, "pp_size": 1, "ep_size": 1, "dp_size": 1}


class StandIn(ThreadingHTTPServer):
    def __init__(self, config, recipe):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.shapes = f"http://127.0.0.1:{self.server_port}", describe_model(config)
        self.parameters = dict.fromkeys(_parameters(self.shapes, plan_model(recipe, self.shapes)), "")
        self.paused, self.updating, self.label = False, False, "default"
        self._joining = threading.Lock()
        self.hangs_at, self.hung, self.released = None, threading.Event(), threading.Event()

    @property
    def version(self):
        number = self.label.split()[0]
        return int(number) if number.isdecimal() else None

    def answer(self, route, body):
        if route == self.hangs_at:
            self.hung.set()
            self.released.wait()
        match route:
            case "server_info":
                return _SETTINGS
            case "model_info":
                served = {"model_type": self.shapes.model_type, "model_path": "elsewhere"}
                return served | {"weight_version": self.label}
            case "weights_checker":
                return {"ranks": [{"checksums": self.parameters}]}
            case "generate":
                return [
                    {"meta_info": {"input_token_logprobs": [[0.0]] * len(ids)}} for ids in body["input_ids"]
                ]
            case "pause_generation" | "continue_generation":
                self.paused = route == "pause_generation"
            case "begin_weight_update" if self.updating:
                return {"success": False, "message": "already open"}
            case "begin_weight_update" | "end_weight_update":
                self.updating = route == "begin_weight_update"
            case "init_weights_update_group":
                with self._joining:
                    self.group = _join(body)
            case "update_weights_from_distributed":
                tensors = zip(body["dtypes"], body["shapes"], strict=True)
                size = sum(getattr(torch, dtype).itemsize * math.prod(shape) for dtype, shape in tensors)
                with self._joining:  # the sender may have joined first; SGLang takes requests in order
                    group = self.group
                group.broadcast([torch.empty(size, dtype=torch.uint8)]).wait()
            case "destroy_weights_update_group":
                self.group = None
            case "update_weight_version":
                self.label = body["new_version"]
        return {}


class _Handler(BaseHTTPRequestHandler):
    def reply(self):
        with suppress(ConnectionError):  # the sender may be dead by now
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            answer = json.dumps(self.server.answer(self.path[1:], body)).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + answer)

    do_GET = do_POST = reply


@contextmanager
def stand_in_server(config, recipe):
    with StandIn(config, recipe) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()


def _join(request):
    name, size, timeout = request["group_name"], request["world_size"], timedelta(minutes=1)
    store = dist.TCPStore(request["master_address"], request["master_port"], size, False, timeout)
    for prefix in (name, f"{name}/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return dist.ProcessGroupGloo(store, request["rank_offset"], size, options)


def _parameters(shapes, plan):
    yield from (tensor.name for tensor in shapes.tensors)
    for linear in shapes.linears:
        stack = {"routed_experts.fc1": "w13_", "routed_experts.fc2": "w2_"}.get(linear.module, "")
        kinds = ["weight", *["bias"] * linear.bias, *["weight_scale"] * precision_of(plan, linear).quantized]
        yield from (f"{linear.engine_name}.{stack}{kind}" for kind in kinds)
