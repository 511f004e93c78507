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
    parser.add_argument("--ordinary-flags", default="", help="and for those outside bitwise mode")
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
    """For `--load-format dummy`. The weights come later."""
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
            *shlex.split("" if bitwise else arguments.ordinary_flags),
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
        raise SystemExit("SGLang did not start.")

    def post(self, route, body):
        return self._client.post(route, json=body)

    def settings(self):
        return self._client.get("server_info").raise_for_status().json()

    def flush(self):
        self._client.post("flush_cache?timeout=10").raise_for_status()

    def generate(self, prompts, tokens, temperature=1.0, **options):
        """From an empty cache."""
        self.flush()
        body = _request(prompts, tokens, temperature=temperature) | options
        return [one["meta_info"] for one in self.post("generate", body).raise_for_status().json()]

    def stream(self, prompts, tokens, every):
        """A sequence's index and length, at its first and last token and after `every` more."""
        body = _request(prompts, tokens, temperature=1.0, stream_interval=every) | {"stream": True}
        with self._client.stream("POST", "generate", json=body) as answer:
            for line in answer.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    if "error" in (report := json.loads(line.removeprefix("data: "))):
                        raise SystemExit(f"SGLang did not sample: {report['error']}")
                    yield report["index"], report["meta_info"]["completion_tokens"]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if failure:
            print(f"SGLang's log ends:\n{self.log.read_text(errors='replace')[-3500:]}", file=sys.stderr)


def _request(prompts, tokens, **sampling):
    """With logprobs, as RL needs them."""
    sampling |= {"max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
