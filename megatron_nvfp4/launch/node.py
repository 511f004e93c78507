"""Supervises one node of a job: doctor, then the engines' checkpoint or their health, then the role itself.

The role scripts start this. Its arguments are not public.
"""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import httpx

from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.errors import InputError, RunError
from megatron_nvfp4.launch.cluster import EngineSoftware
from megatron_nvfp4.launch.job import NODES_VARIABLES, JobFolder
from megatron_nvfp4.launch.placement import attention_groups
from megatron_nvfp4.launch.planning import require_agreement
from megatron_nvfp4.launch.ports import BLOCK_SIZE, free_blocks
from megatron_nvfp4.launch.processes import Processes, children_of
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.rl.setup.config import load_run_config
from megatron_nvfp4.targets.engine import KEY_VARIABLE, PLUGIN

URLS_VARIABLE = "MEGATRON_NVFP4_ENGINE_URLS"
_SECONDS_BETWEEN_POLLS = 0.5
_logger = logging.getLogger("megatron_nvfp4.launch.node")


class Node:
    def __init__(self, options: argparse.Namespace, command: list[str], processes: Processes) -> None:
        self.options, self.command, self.processes = options, command, processes
        self.folder = JobFolder(options.folder)
        self.config = load_run_config(self.folder.settings)
        names = list(_nodes(options.role))
        self.index = names.index(os.environ["SLURMD_NODENAME"]) if len(names) > 1 else 0

    def run(self) -> None:
        if self.options.doctor:
            backend = self.config.backend if self.options.role == "trainer" else "auto"
            self._run_ours(
                "doctor", "--recipe", self.config.recipe, "--backend", backend, *self._engine_checks()
            )
        if self.options.role == "trainer":
            self._train()
        else:
            self._serve()

    def _engine_checks(self) -> list[str]:
        """A module of the user's own may start SGLang in another interpreter."""
        python, _, module, *flags = self.command
        if self.options.role != "engine" or module != EngineSoftware().sglang_module:
            return []
        return ["--engine", "sglang", "--engine-python", python, *["--plugin"] * (PLUGIN in flags)]

    def _train(self) -> None:
        urls = [
            f"http://{_endpoint(address, port)}"
            for index, address in enumerate(_nodes("engine").values() if self.options.servers else ())
            for port in self._ports(index)
            if index % self.options.server_nodes == 0  # a server's first node answers for it
        ]
        for url in urls:
            self._wait_for(f"a healthy engine at {url}", lambda url=url: _healthy(url))  # type: ignore[misc]
        env = {"PET_NODE_RANK": str(self.index), "PET_MASTER_ADDR": next(iter(_nodes("trainer").values()))}
        # torchrun treats its ranks' arguments as templates, in which $$ stands for $.
        split = self.command.index("--")
        command = [*self.command[:split], *(word.replace("$", "$$") for word in self.command[split:])]
        if self.options.script:
            env[URLS_VARIABLE] = ",".join(urls or self.config.engine.urls)
        elif urls:
            command += ["--set", f"engine.urls={json.dumps(urls)}"]
        torchrun = self.processes.start(command, env)
        # A repeated SIGTERM would make `train` give up the step that it is in.
        request = signal.SIGTERM if self.options.script else signal.SIGUSR1
        while torchrun.poll() is None:
            # Again and again: a rank that is still starting does not listen yet.
            for rank in children_of(torchrun.pid) if self.folder.stop_request.exists() else ():
                with suppress(ProcessLookupError):
                    os.kill(rank, request)
            time.sleep(_SECONDS_BETWEEN_POLLS)
        # Megatron's --exit-signal-handler saves and exits with 0, though the work is not done.
        if self.folder.stop_request.exists() and (torchrun.returncode or self.options.script):
            raise RunError("The trainer was told to stop.")
        if torchrun.returncode:
            raise RunError(f"torchrun ended with exit code {torchrun.returncode}. The cause is above.")

    def _serve(self) -> None:
        checkpoint: Path = self.options.checkpoint
        exported = (checkpoint / "config.json").exists
        if self.index == 0 and not exported():
            self._run_ours("export", self.config.model, str(checkpoint), "--recipe", self.config.recipe)
        self._wait_for(f"the export in {checkpoint}", exported)
        python, _, module, *flags = self.command
        self._audit(checkpoint, flags)
        starter = str(Path(__file__).with_name("start_server.py"))
        # SGLang compiles kernels with the `ninja` beside its interpreter, which it looks for on the PATH.
        path = os.pathsep.join([str(Path(shutil.which(python) or python).parent), *os.get_exec_path()])
        shared = {"SGLANG_ADMIN_API_KEY": os.environ[KEY_VARIABLE].strip(), "PATH": path}
        servers, ports = [], self._ports(self.index)
        for number, block in enumerate(free_blocks(len(ports), taken=ports)):
            own = [f"--nccl-port={block[-1]}", *self._meeting_flags(block, flags)]
            command = [python, "-P", starter, module, *own, *flags, f"--port={ports[number]}"]
            servers.append(self.processes.start(command, shared | self._gpus_of(number)))
        while not (ended := [server for server in servers if server.poll() is not None]):
            time.sleep(_SECONDS_BETWEEN_POLLS)
        # Even with 0: the first role to end decides the job's result.
        raise RunError(f"An SGLang server ended with exit code {ended[0].returncode}. The cause is above.")

    def _audit(self, checkpoint: Path, flags: list[str]) -> None:
        """Now with the real checkpoint, and with whatever the shell, `setup` and the image have set."""
        shapes = describe_model(self.folder.planned_model)
        if [*map(astuple, describe_model(checkpoint).linears)] != [*map(astuple, shapes.linears)]:
            raise InputError(
                f"{checkpoint} is not the model that this job was planned for. Correct job.config_json or "
                "job.engine_checkpoint."
            )
        rollout = Launch(source="the engine", env=dict(os.environ), words=flags)
        for caution in require_agreement(
            shapes, plan_model(self.config.recipe, shapes), None, rollout, [checkpoint]
        ):
            self.say(f"warning: {caution}", logging.WARNING)

    def _meeting_flags(self, block: range, flags: list[str]) -> list[str]:
        """A server's nodes meet at its first, on ports that follow those of all servers."""
        if (count := self.options.server_nodes) == 1:
            return [f"--dist-init-addr=127.0.0.1:{block[0]}"] * (attention_groups(flags) > 1)
        addresses, first = list(_nodes("engine").values()), self.index - self.index % count
        port = self._ports(len(addresses))[0] + first // count * BLOCK_SIZE
        meeting = _endpoint(addresses[first], port)
        return [f"--nnodes={count}", f"--node-rank={self.index - first}", f"--dist-init-addr={meeting}"]

    def _ports(self, node: int) -> range:
        first = self.options.port + node * self.options.servers
        return range(first, first + self.options.servers)

    def _gpus_of(self, server: int) -> dict[str, str]:
        if not (count := self.options.server_gpus):
            return {}
        first = self.options.first_gpu + server * count
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else [str(gpu) for gpu in range(first + count)]
        if len(visible) < first + count:
            raise InputError(f"This node has only the GPUs {listed}. Correct the cluster's gpus_per_node.")
        return {"CUDA_VISIBLE_DEVICES": ",".join(visible[first : first + count])}

    def _run_ours(self, *arguments: str) -> None:
        self.say(f"Running {arguments[0]}.")
        process = self.processes.start([sys.executable, "-m", "megatron_nvfp4", *arguments])
        code = process.wait()
        self.processes.forget(process)
        if code:
            raise RunError(f"{arguments[0]} failed with exit code {code}. The cause is above.")

    def _wait_for(self, what: str, ready: Callable[[], bool]) -> None:
        seconds = self.config.engine.start_timeout_seconds
        deadline = time.monotonic() + seconds
        if not ready():
            self.say(f"Waiting up to {seconds:g} s for {what}.")
        while not ready():
            if self.folder.stop_request.exists():
                raise RunError(f"Told to stop while waiting for {what}.")
            if time.monotonic() > deadline:
                raise RunError(
                    f"Waited {seconds:g} s for {what}. See the engine's log, or raise "
                    "engine.start_timeout_seconds."
                )
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def say(self, message: str, level: int = logging.INFO) -> None:
        _logger.log(level, "[%s %d] %s", self.options.role, self.index, message)


def _nodes(role: str) -> dict[str, str]:
    """The address of each node, by name."""
    return dict(word.partition("=")[::2] for word in os.environ[NODES_VARIABLES[role]].split())


def _endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=30, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=NODES_VARIABLES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    for flag in ("--servers", "--port", "--first-gpu", "--server-gpus"):
        parser.add_argument(flag, type=int, default=0)
    parser.add_argument("--server-nodes", type=int, default=1)
    for flag in ("--doctor", "--script"):
        parser.add_argument(flag, action="store_true")
    logging.basicConfig(format="%(message)s")
    _logger.setLevel(logging.INFO)
    split = arguments.index("--")
    options, processes = parser.parse_args(arguments[:split]), Processes()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: JobFolder(options.folder).stop_request.touch())
    signal.signal(signal.SIGHUP, lambda *_: sys.exit(1))
    try:
        Node(options, list(arguments[split + 1 :]), processes).run()
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    finally:
        processes.kill_all()


if __name__ == "__main__":
    main(sys.argv[1:])
