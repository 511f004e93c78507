"""Real engines start on a BF16 checkpoint and take BF16 through their own routes, in each tested release."""

import base64
import json
import random
import socket
import subprocess
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import httpx
import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.engines.sglang.tensors import _pickled
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.serving.sglang import versions as sglang
from megatron_nvfp4.serving.vllm import versions as vllm
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.transfer.digest_table import DigestTable
from tests.interop.environments import HERE, pinned_python, readers_python, vllm_variables
from tests.interop.served import RECIPE, TOKENS, two_sets_of_weights
from tests.interop.sglang_server import SGLangServer, free_port
from tests.sync.cases import in_block_fp8, save, stacked, tensors_in

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning"),
]


def releases(engine):
    """None stands for the newest."""
    return [None, *(pytest.param(release, marks=pytest.mark.hosts) for release in engine.TESTED[:-1])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    a, _ = two_sets_of_weights(folder, "qwen3_moe")
    save(folder / "fp8", *in_block_fp8(read_model_config(a), tensors_in(a)))
    for name in ("a", "b", "fp8"):
        export_checkpoint(folder / name, folder / f"{name}.export", RECIPE)
    return folder


def settings_for(target, folder):
    shapes = describe_model(folder / "a")
    return emit(target, Request(plan=plan_model(RECIPE, shapes), shapes=shapes, plugin=True))


@pytest.mark.parametrize("release", releases(vllm))
def test_vllm(folder, release):
    python, settings = (
        pinned_python(f"vllm-{release}") if release else readers_python(),
        settings_for("vllm", folder),
    )
    done = subprocess.run(
        [python, "-P", HERE / "vllm_takes_bf16.py", folder, *settings.args],
        env=vllm_variables(**settings.env),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]


class OwnRoutes:
    def __init__(self, server, has_sessions):
        self.server, self.has_sessions = server, has_sessions

    @contextmanager
    def update(self):
        if self.has_sessions:
            self.server.post("begin_weight_update")
        yield
        if self.has_sessions:
            self.server.post("end_weight_update")

    def logprobs(self):
        return self.server.logprobs(TOKENS)[0]

    def from_disk(self, checkpoint):
        self.server.post("update_weights_from_disk", {"model_path": str(checkpoint)})
        return self.logprobs()

    def send_tensors(self, tensors):
        with self.update():
            for bucket in buckets(tensors):
                payload = base64.b64encode(_pickled(bucket)).decode()
                self.server.post("update_weights_from_tensor", {"serialized_named_tensors": [payload]})

    def as_tensors(self, tensors):
        self.send_tensors(tensors)
        return self.logprobs()

    def by_broadcast(self, tensors):
        port, patience = free_port(), timedelta(seconds=120)
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        place["backend"] = "gloo"
        group = {"group_name": "test"}
        with socket.create_server(("127.0.0.1", port)) as listener:
            asked = in_background(lambda: self.server.post("init_weights_update_group", place | group))
            store = dist.TCPStore("127.0.0.1", port, 2, True, patience, master_listen_fd=listener.detach())
        for prefix in ("test", "test/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        gloo = dist.ProcessGroupGloo(store, 0, 2, patience)
        asked.result()
        with self.update():
            for bucket in buckets(tensors):
                request = {
                    "names": [name for name, _ in bucket],
                    "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
                    "shapes": [tensor.shape for _, tensor in bucket],
                }
                asked = in_background(
                    partial(self.server.post, "update_weights_from_distributed", request | group)
                )
                for _, tensor in bucket:
                    gloo.broadcast([tensor]).wait()
                asked.result()
        return self.logprobs()


def buckets(tensors):
    shuffled = [(name, tensor.clone()) for name, tensor in random.sample(list(tensors.items()), len(tensors))]
    return [shuffled[start : start + 9] for start in range(0, len(shuffled), 9)]


@pytest.mark.parametrize("release", releases(sglang))
def test_sglang(folder, release, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings, shapes = settings_for("sglang", folder), describe_model(folder / "a")
    a, b = tensors_in(folder / "a"), tensors_in(folder / "b")
    table = DigestTable(plan_model(RECIPE, shapes), shapes, torch.device("cpu"))
    flags = [*settings.args, "--enable-memory-saver"]
    with SGLangServer(folder / "a", folder, *flags, release=release, **settings.env) as server:
        routes = OwnRoutes(server.wait(), has_sessions=release is None)
        cold_start, of_b = routes.logprobs(), routes.from_disk(folder / "b.export")
        assert cold_start != of_b and cold_start == routes.from_disk(folder / "a.export")
        assert routes.from_disk(folder / "b") == of_b
        assert routes.by_broadcast(stacked(a)) == cold_start

        server.post("release_memory_occupation")
        server.post("resume_memory_occupation")
        assert routes.as_tensors(dict([*table.watch(b.items()), table.take()])) == of_b
        assert "36 matrices in 'nvfp4-rl' have the trainer's digests" in server.log.read_text()

        del a["model.layers.0.mlp.experts.1.up_proj.weight"]
        if routes.has_sessions:
            with pytest.raises(AssertionError, match=r"experts\.1\.gate_proj\.weight came without"):
                routes.as_tensors(a)
        with pytest.raises((AssertionError, httpx.TransportError)):
            routes.logprobs() if routes.has_sessions else routes.as_tensors(a)
        assert "RunError: The weights cannot be served after the last update" in server.log.read_text()


@pytest.mark.hosts
@pytest.mark.parametrize("release", releases(sglang))
def test_sglang_on_block_fp8_and_two_ranks_until_its_weights_are_discarded(folder, release):
    settings = settings_for("sglang", folder)
    flags = [*settings.args, "--tp-size", "2", "--ep-size", "2", "--enable-memory-saver"]
    with SGLangServer(folder / "fp8", folder, *flags, release=release, **settings.env) as server:
        routes = OwnRoutes(server.wait(), has_sessions=release is None)
        assert routes.logprobs() == routes.from_disk(folder / "fp8.export") != routes.from_disk(folder / "b")
        server.post("release_memory_occupation")
        server.post("resume_memory_occupation")
        with pytest.raises((AssertionError, httpx.TransportError)):
            routes.logprobs()
        assert "RunError: The engine discarded its weights" in server.log.read_text()


@pytest.mark.hosts
def test_verl_s_sglang_gets_latent_attention_s_joined_matrix_in_any_bucketing(tmp_path):
    """SGLang compares its own parameters. Nothing is sampled."""
    a, b = two_sets_of_weights(tmp_path, "deepseek_v3")
    settings = settings_for("sglang", tmp_path)
    variables = settings.env | {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
    as_released = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    flags = [*settings.args, "--json-model-override-args", json.dumps(as_released)]
    with SGLangServer(a, tmp_path, *flags, release="0.5.12", **variables) as server:
        routes = OwnRoutes(server.wait(), has_sessions=False)
        server.post("weights_checker", {"action": "snapshot"})
        server.post("update_weights_from_disk", {"model_path": str(b)})
        with pytest.raises(AssertionError, match="fused_qkv_a_proj_with_mqa"):
            server.post("weights_checker", {"action": "compare"})
        routes.send_tensors(tensors_in(a))
        server.post("weights_checker", {"action": "compare"})
