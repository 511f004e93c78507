"""Starts `train` under torchrun, and SGLang servers, with real NCCL between their ranks.

Each rank gets a GPU of its own if the machine has enough. If not, ranks share one. NCCL refuses that within a
host, so each rank then names a host of its own, and they talk over loopback. That shows whether a layout
works, and nothing about its speed.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import torch

from megatron_nvfp4.launch.ports import free_blocks
from megatron_nvfp4.launch.processes import children_of
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
# The command that starts a server, with any flags that this machine needs.
SGLANG = os.environ.get("MEGATRON_NVFP4_TEST_SGLANG", f"{sys.executable} -m sglang.launch_server")
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}


def places(device, count):
    """The variables of `count` ranks that work together."""
    if device == "cpu":
        return [_LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}] * count
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",") if listed else [str(gpu) for gpu in range(torch.cuda.device_count())]
    return [
        _LOOPBACK
        | {"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)]}
        | ({"NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"} if count > len(gpus) else {})
        for rank in range(count)
    ]


class Process:
    def __init__(self, command, log, variables):
        self.log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [str(word) for word in command],
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1", KEY_VARIABLE: KEY} | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.poll = self._process.poll

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, seconds=900):
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        raise AssertionError(f"Still running after {seconds} s:\n{self.output[-6000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.poll() is None:
            for leader in (*children_of(self._process.pid), self._process.pid):  # ranks lead their own groups
                with suppress(ProcessLookupError):
                    os.killpg(leader, signal.SIGKILL)
        self._process.wait()


class Training(Process):
    def __init__(self, ranks, config, out, *arguments, **variables):
        """`ranks` are from `places`, and `config` is a run config's content."""
        self._out, self._records = out, out.with_name(f"{out.name}-{time.monotonic_ns()}")
        self._records.mkdir()
        (self._records / "run.yaml").write_text(json.dumps(config, default=str))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", len(ranks)]
        torchrun += ["--standalone", "--local-addr", "127.0.0.1", "-m", "--", "tests.gpu.rank"]
        train = ["train", self._records / "run.yaml", "--out", out, *arguments]
        command = [*torchrun, json.dumps(ranks), self._records, *train]
        super().__init__(command, self._records / "train.log", variables)

    def metrics(self):
        """Once the run has ended well."""
        assert self.wait() == 0, self.output[-8000:]
        return [json.loads(line) for line in (self._out / "metrics.jsonl").read_text().splitlines()]

    def records(self):
        """What `rank.py` noted on each rank."""
        return [json.loads(path.read_text()) for path in sorted(self._records.glob("rank-*.json"))]


class GpuServer:
    """Each rank is a process of its own, as on separate nodes, so that each can have its own variables."""

    def __init__(self, ranks, export, flags, variables):
        (meeting, *_), ports, nccl_ports = free_blocks(3, taken=())  # SGLang counts on from the first
        self.url = f"http://127.0.0.1:{ports[0]}"
        command = [*shlex.split(SGLANG), "--model-path", export, "--host", "127.0.0.1"]
        command += ["--nnodes", len(ranks), "--dist-init-addr", f"127.0.0.1:{meeting}"]
        command += ["--disable-custom-all-reduce", "--skip-tokenizer-init", "--skip-server-warmup"]
        command += ["--max-total-tokens", 32768, "--max-running-requests", 64, "--mem-fraction-static", 0.95]
        command += ["--cuda-graph-bs-decode", 8, 16, 64, "--sleep-on-idle"]
        shared = {"SGLANG_ADMIN_API_KEY": KEY, "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
        self._ranks = []
        with ExitStack() as started:
            for rank in reversed(range(len(ranks))):
                if rank == 0 and any(str(flag).startswith("--attn-dp-size") for flag in flags):
                    # Every node requires the first one's ports to be free on its own host, which here is
                    # the first one's too. It logs its arguments once it has checked them.
                    wait_until(lambda: all("server_args=" in one.output for one in self._alive()), 900, 0.1)
                own = ["--node-rank", rank, "--port", ports[rank], "--nccl-port", nccl_ports[rank]]
                log = export.with_name(f"server-{rank}.log")
                process = Process([*command, *flags, *own], log, variables | ranks[rank] | shared)
                self._ranks.append(started.enter_context(process))
            self._stop = started.pop_all().close

    def _alive(self):
        for rank in self._ranks:
            assert rank.poll() is None, rank.output[-6000:]
        return self._ranks

    def wait(self):
        def healthy():
            self._alive()
            with suppress(httpx.HTTPError):
                return httpx.get(f"{self.url}/health", timeout=60, trust_env=False).is_success

        wait_until(healthy, 900, 0.5)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()


def start_server(device, ranks, export, recipe, *flags, bitwise=False):
    shapes = describe_model(export)
    request = Request(
        plan=plan_model(recipe, shapes), shapes=shapes, plugin=True, engine_gpus=len(ranks), bitwise=bitwise
    )
    settings = emit("sglang", request)
    if device == "cpu":
        return SGLangServer(export, export.parent, *flags, *settings.args, **settings.env)
    return GpuServer(ranks, export, [*flags, *settings.args], settings.env)
