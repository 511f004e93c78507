"""Starts an unmodified SGLang server on loopback, with the flags that `emit` gives."""

import argparse
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from megatron_nvfp4.checkpoints.writer import describing_files
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request


def command_line(description, layers):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="configs/models/qwen3-30b-a3b.json")
    parser.add_argument("--layers", type=int, default=layers)
    parser.add_argument("--recipe", default="nvfp4-rl")
    parser.add_argument("--launcher", default=f"{sys.executable} -m sglang.launch_server")
    parser.add_argument("--flags", default="", help="more flags for every server")
    parser.add_argument("--port", type=int, default=23000)
    parser.add_argument("--folder", type=Path, default=None, help="for models and logs; else a temporary one")
    return parser


def model_config(arguments):
    config = read_model_config(arguments.model) | {"num_hidden_layers": arguments.layers}
    return {"architectures": ["Qwen3MoeForCausalLM"]} | config


@contextmanager
def work_folder(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def weightless_checkpoint(folder, config, recipe):
    """For `--load-format dummy`. A sync then brings the weights."""
    folder.mkdir()
    files = {"config.json": json.dumps(config).encode()}
    if recipe != "bf16":
        files = describing_files(plan_model(recipe, config), describe_model(config))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


class Server:
    def __init__(self, arguments, checkpoint, recipe, *flags, plugin=True, bitwise=False):
        shapes = describe_model(checkpoint)
        request = Request(plan=plan_model(recipe, shapes), shapes=shapes, plugin=plugin, bitwise=bitwise)
        settings, key = emit("sglang", request), os.environ.setdefault(KEY_VARIABLE, secrets.token_hex(16))
        self.url, self.log = (
            f"http://127.0.0.1:{arguments.port}",
            checkpoint.with_name(f"{checkpoint.name}.log"),
        )
        self._client = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=900, trust_env=False
        )
        command = [
            *shlex.split(arguments.launcher),
            *("--model-path", str(checkpoint), "--host", "127.0.0.1", "--port", str(arguments.port)),
            *("--skip-tokenizer-init", "--skip-server-warmup"),
            *settings.args,
            *map(str, flags),
            *shlex.split(arguments.flags),
        ]
        loopback = {
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self.log.with_suffix('.store')}",
        }
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | settings.env | loopback | {"SGLANG_ADMIN_API_KEY": key},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait(self):
        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                if self._client.get("health", timeout=60).is_success:
                    return self
            time.sleep(0.25)
        raise SystemExit(f"SGLang did not start:\n{self.log.read_text(errors='replace')[-3500:]}")

    def post(self, route, body):
        return self._client.post(route, json=body)

    def settings(self):
        return self._client.get("server_info").raise_for_status().json()

    def generate(self, prompts, tokens, temperature=1.0, flush=True, **options):
        """From an empty cache, and with logprobs, as RL needs them."""
        if flush:
            self._client.post("flush_cache?timeout=10").raise_for_status()
        sampling = {"max_new_tokens": tokens, "temperature": temperature, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, **options}
        return [
            one["meta_info"] for one in self._client.post("generate", json=body).raise_for_status().json()
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
