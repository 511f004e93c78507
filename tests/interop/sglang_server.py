"""Starts a real SGLang server on the CPU, on loopback.

As a command it takes `sglang.launch_server`'s flags, and the admin key from MEGATRON_NVFP4_ENGINE_KEY:

    python -m tests.interop.sglang_server --model-path EXPORT --port 30000
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx

from tests.interop.environments import HERE, pinned_python, sglang_python, variables

KEY = "key-of-the-test-servers"
# A caller's flags win over these, and lose to the next. The tokens decide the cache's size. With a smaller
# fraction, SGLang stops when other processes take some of the machine's memory while it loads.
_DEFAULT_FLAGS = (
    "--max-total-tokens 4096 --max-running-requests 64 --mem-fraction-static 0.99 "
    "--max-mamba-cache-size 320"  # or recurrent states would take most of the host's memory
)
_CPU_FLAGS = (
    "--device cpu --host 127.0.0.1 --attention-backend torch_native --moe-runner-backend auto "
    "--skip-tokenizer-init --disable-overlap-schedule --skip-server-warmup --grammar-backend none "
    "--sleep-on-idle"
)
_OWN_MEMORY = r"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *(?:\[heap\]|\[anon.*)?$"


def command(flags, release=None):
    """`release` is one that a framework pins. Left out: the newest."""
    python = pinned_python(f"sglang-{release}") if release else sglang_python()
    script = HERE / ("pinned" if release else "") / "sglang_on_cpu.py"
    return [str(python), "-P", str(script), *_DEFAULT_FLAGS.split(), *flags, *_CPU_FLAGS.split()]


def environment(rendezvous, **extra):
    settings = variables(
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        SGLANG_CPU_OMP_THREADS_BIND="0|0|0|0",  # lets four ranks start; nothing is bound without AMX
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_NCCL_SO_PATH=os.devnull,  # several ranks would use any NCCL that loads
        SGLANG_USE_CPU_ENGINE="1",
        # Through a file: torch's own rendezvous listens on every interface.
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{rendezvous}",
        TORCHDYNAMO_DISABLE="1",
        **extra,
    )
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # this also runs outside make; bytecode halves the start
    return settings


class SGLangServer:
    """Starts at once, so that several can load together. `wait` before use, and `stop` after."""

    def __init__(self, model, scratch, *flags, port=None, release=None, **extra_variables):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = Path(scratch) / f"sglang-{uuid.uuid4().hex[:8]}.log"
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command(["--model-path", str(model), "--port", str(self.port), *flags], release),
                env=environment(
                    self.log.with_suffix(".store"), MEGATRON_NVFP4_ENGINE_KEY=KEY, **extra_variables
                ),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self, seconds=900):
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(f"{self.url}/health", timeout=30, trust_env=False).is_success:
                    return self
            time.sleep(0.5)
        raise RuntimeError(f"SGLang did not start:\n{self.log.read_text(errors='replace')[-6000:]}")

    def post(self, route, body=None, timeout=120):
        headers = {"Authorization": f"Bearer {KEY}"}
        answer = httpx.post(
            f"{self.url}/{route}", json=body or {}, headers=headers, timeout=timeout, trust_env=False
        )
        assert answer.is_success, answer.text
        return answer.json()

    def logprobs(self, tokens, timeout=120):
        """Of each token but the first; and the version of the weights that gave them."""
        body = {"input_ids": tokens, "return_logprob": True, "logprob_start_len": 0}
        answer = self.post("generate", body | {"sampling_params": {"max_new_tokens": 1}}, timeout)[
            "meta_info"
        ]
        return [entry[0] for entry in answer["input_token_logprobs"][1:]], answer["weight_version"]

    def flip_a_bit(self, data):
        """Behind the server's back, in each copy of `data` in its workers' memory. Returns their number."""
        flipped, pid = 0, self._process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            regions = re.findall(_OWN_MEMORY, Path(f"/proc/{child}/maps").read_text())
            with Path(f"/proc/{child}/mem").open("r+b", buffering=0) as memory:
                for start, stop in ((int(first, 16), int(last, 16)) for first, last in regions):
                    for match in re.finditer(re.escape(data), os.pread(memory.fileno(), stop - start, start)):
                        flipped += os.pwrite(memory.fileno(), bytes([data[0] ^ 1]), start + match.start())
        return flipped

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def free_port():
    """Below the ports that the kernel hands out: gloo might take one of those while the server loads."""
    while True:
        port = 20000 + secrets.randbelow(10000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


if __name__ == "__main__":
    # A job adds this flag within the process, and it must stay off the next one's command line.
    keys = [word for word in sys.argv if word.startswith("--api-key=")]
    words = command([word for word in sys.argv[1:] if word not in keys])
    os.environ["MEGATRON_NVFP4_TEST_FLAG"] = "".join(keys[-1:])
    os.execve(words[0], words, environment(Path(tempfile.gettempdir()) / f"sglang-{uuid.uuid4().hex}.store"))
