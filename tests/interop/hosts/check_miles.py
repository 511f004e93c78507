"""miles' own parser, `init` and `setup_model_and_optimizer`, under the settings that `emit` gives it."""

import re
import sys

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from megatron_nvfp4.trainer.quantize.apply import applied_to
from tests.interop.hosts.absent import mock_packages
from tests.interop.te.without_gpu import PRODUCTS, QUANTIZED, blackwell
from tests.support.models import config_of, save_model_of

pytestmark = pytest.mark.filterwarnings("ignore")

ARGUMENTS = """
    --num-layers 4 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --kv-channels 32
    --group-query-attention --num-query-groups 2 --qk-layernorm --disable-bias-linear --swiglu
    --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 10000
    --untie-embeddings-and-output-weights --vocab-size 128 --tokenizer-type NullTokenizer
    --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 64 --moe-grouped-gemm --moe-aux-loss-coeff 0
    --moe-token-dispatcher-type alltoall --attention-dropout 0 --hidden-dropout 0 --no-rope-fusion
    --use-cpu-initialization --lr 1e-2 --actor-num-nodes 1 --actor-num-gpus-per-node 1 --rollout-num-gpus 1
    --num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4
    --no-gradient-accumulation-fusion --debug-disable-optimizer
"""


def test_miles_builds_a_model_that_follows_the_recipe(tmp_path, monkeypatch):
    mock_packages("polars", "sglang", "sglang_router")
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    export_checkpoint(weights, tmp_path / "export", "nvfp4-rl")
    shapes = describe_model(weights)
    settings = emit("miles", Request(plan=plan_model("nvfp4-rl", shapes), shapes=shapes, plugin=True))
    for name, value in settings.env.items():
        monkeypatch.setenv(name, value)
    paths = ["--hf-checkpoint", str(tmp_path / "export"), "--ref-load", str(tmp_path)]
    without_engine = re.sub(r"--sglang-\S+( [^-]\S*)?", "", " ".join(settings.args))
    monkeypatch.setattr(sys, "argv", ["train.py", *ARGUMENTS.split(), *paths, *without_engine.split()])
    monkeypatch.setattr("miles.utils.arguments.sglang_validate_args", lambda args: None)

    from miles.backends.megatron_utils import initialize, model
    from miles.utils.arguments import parse_args

    with blackwell():
        args = parse_args()
        parallel_state.destroy_model_parallel()  # miles makes its own groups
        initialize.init(args)
        chunks, _, _ = model.setup_model_and_optimizer(args)
        assert applied_to(chunks).backend.name == "te"
        tokens = torch.randint(128, (1, 11))

        def step(_, chunk):
            return chunk(tokens, None, None, labels=tokens), lambda loss: (
                loss.mean(),
                {"loss": loss.mean().item()},
            )

        losses = []
        for _ in range(3):
            PRODUCTS.clear(), QUANTIZED.clear()
            chunks[0].zero_grad_buffer()
            results = get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=None,
                model=chunks,
                num_microbatches=2,
                seq_length=11,
                micro_batch_size=1,
            )
            chunks[0].finish_grad_sync()
            for parameter in chunks[0].parameters():  # miles' optimizers are GPU kernels
                parameter.data -= 0.01 * parameter.main_grad
            losses.append(results[0]["loss"])
            assert sum(product.recipe is not None for product in PRODUCTS) == 2 * 3 * 4 * 2
            assert sum(isinstance(tensor, torch.nn.Parameter) for tensor in QUANTIZED) == 3 * 4 * 2
        assert losses[0] > losses[1] > losses[2]
