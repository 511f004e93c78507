"""What the tests against real SGLang servers share."""

import httpx
import pytest
import torch
from safetensors.torch import save_file

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import describe_model, plan_model, read_model_config
from megatron_nvfp4.sync import SGLangEngine, WeightSync, export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.engine import KEY_VARIABLE
from megatron_nvfp4.targets.settings import Request
from tests.interop.sglang_server import KEY, SGLangServer
from tests.support.models import layout, megatron_model, save_hugging_face_model
from tests.sync.cases import tensors_in

RECIPE = "nvfp4-rl"
TOKENS = list(range(3, 250, 8))
SMALL = {"bucket_bytes": 100_000, "staging_bytes": 250_000}


def start(weights, *flags, port=None, recipe=RECIPE, **request):
    export, shapes = weights.with_suffix(".export"), describe_model(weights)
    if not export.exists():
        export_checkpoint(weights, export, recipe)
    settings = emit(
        "sglang", Request(plan=plan_model(recipe, shapes), shapes=describe_model(export), **request)
    )
    return SGLangServer(export, weights.parent, *settings.args, *flags, port=port, **settings.env)


def two_sets_of_weights(folder, family):
    # SGLang gives every layer of a Qwen MoE experts, whatever the config says.
    sizes = {"vocab_size": 259, "mlp_only_layers": []}
    first, second = (save_hugging_face_model(folder / name, family, **sizes) for name in "ab")
    shuffled = {
        name: value.flatten()[torch.randperm(value.numel())].view_as(value)
        for name, value in tensors_in(first).items()
    }
    save_file(shuffled, second / "model.safetensors")
    return first, second


def load(weights, parallel=None, recipe=RECIPE):
    chunks = megatron_model(read_model_config(weights), parallel, weights)
    return chunks, apply_recipe(chunks, recipe, quiet=True)


def with_key(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, KEY)
        return function(*arguments)


def sync_from_ranks(weights, urls, sizes, options, version, recipe=RECIPE):
    with layout(**sizes) as parallel:
        engines = [SGLangEngine(url, timeout=60, **options) for url in urls]
        with WeightSync(*load(weights, parallel, recipe), engines, weights, version=version, **SMALL) as sync:
            return sync.update()


def assert_paused(server):
    with pytest.raises(httpx.ReadTimeout):
        server.logprobs(TOKENS, timeout=3)


def head_misnamed(_, filled):
    return [entry._replace(name=entry.name.replace("lm_head", "head")) for entry in filled.bucket.entries]


def scales_typed_as_bytes(_, filled):
    return [
        entry._replace(dtype=torch.uint8) if entry.name.endswith("weight_scale") else entry
        for entry in filled.bucket.entries
    ]


def gap(first, second):
    return (torch.tensor(first) - torch.tensor(second)).abs().mean().item()
