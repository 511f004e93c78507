"""A complete RL loop of your own: plain Megatron-Core, a recipe, and an SGLang server kept in sync.

The model has the shape of the demo's and starts from random weights. Its reward is the share of even
tokens in a response. The lines that this package adds to such a loop are marked `NVFP4`.

Start SGLang on an export of the demo's run (see docs/sync-and-export.md), give both sides the same
MEGATRON_NVFP4_ENGINE_KEY, and run:

    torchrun --nproc-per-node 1 examples/own_loop.py EXPORT http://127.0.0.1:30000
"""

import argparse
import os

import httpx
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.plugin import fixed_weights, megatron_on_cpu
from megatron_nvfp4.sync import SGLangEngine, WeightSync

PROMPT, RESPONSES, RESPONSE_TOKENS, MICROBATCHES = [1, 2, 3], 32, 6, 2


def build_model(hf: dict) -> GPTModel:
    """A Qwen2-MoE. A real run would load its checkpoint into this model."""
    config = TransformerConfig(
        num_layers=hf["num_hidden_layers"],
        hidden_size=hf["hidden_size"],
        num_attention_heads=hf["num_attention_heads"],
        num_query_groups=hf["num_key_value_heads"],
        num_moe_experts=hf["num_experts"],
        moe_router_topk=hf["num_experts_per_tok"],
        moe_router_pre_softmax=not hf["norm_topk_prob"],
        moe_ffn_hidden_size=hf["moe_intermediate_size"],
        moe_shared_expert_intermediate_size=hf["shared_expert_intermediate_size"],
        moe_shared_expert_gate=True,
        moe_token_dispatcher_type="alltoall",
        normalization="RMSNorm",
        layernorm_epsilon=hf["rms_norm_eps"],
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        add_qkv_bias=True,
        hidden_dropout=0.0,  # the sampler has none
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        init_method_std=hf["initializer_range"],
        use_cpu_initialization=True,
    )
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=hf["vocab_size"],
        max_sequence_length=hf["max_position_embeddings"],
        position_embedding_type="rope",
        rotary_base=hf.get("rope_parameters", hf)["rope_theta"],
    ).cuda()


def sample(url: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of a group of responses, and the logprobs that the server drew them with."""
    settings = {"max_new_tokens": RESPONSE_TOKENS, "ignore_eos": True, "temperature": 1.0, "top_k": -1}
    body = {"input_ids": [PROMPT] * RESPONSES, "sampling_params": settings, "return_logprob": True}
    key = {"Authorization": f"Bearer {os.environ['MEGATRON_NVFP4_ENGINE_KEY']}"}
    answers = httpx.post(f"{url}/generate", json=body, headers=key, timeout=600).raise_for_status().json()
    drawn = [[entry[:2] for entry in answer["meta_info"]["output_token_logprobs"]] for answer in answers]
    logprobs, tokens = torch.tensor(drawn).cuda().unbind(-1)
    return tokens.long(), logprobs


def score(model: torch.nn.Module, responses: torch.Tensor) -> torch.Tensor:
    """The trainer's logprob of each token of the responses."""
    tokens = torch.cat([responses.new_tensor(PROMPT).expand(len(responses), -1), responses], 1)
    logits = model(tokens[:, :-1], None, None)[:, -RESPONSE_TOKENS:]
    return logits.float().log_softmax(-1).gather(-1, responses[..., None])[..., 0]


def backward(model: DistributedDataParallel, responses: torch.Tensor, rewards: torch.Tensor) -> torch.Tensor:
    """Accumulates the policy gradient, and returns the logprobs."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    scored = []
    model.zero_grad_buffer()
    with fixed_weights(model):  # NVFP4: the microbatches share one quantized copy of the weights
        for part, advantage in zip(
            responses.chunk(MICROBATCHES), advantages.chunk(MICROBATCHES), strict=True
        ):
            logprobs = score(model, part)
            (-(advantage[:, None] * logprobs).mean() / MICROBATCHES).backward()
            scored.append(logprobs.detach())
    model.finish_grad_sync()
    return torch.cat(scored)


def train(export: str, url: str, recipe: str, steps: int) -> None:
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    hf = read_model_config(export)
    gpt = build_model(hf)
    plan = apply_recipe(gpt, recipe)  # NVFP4: on every rank, before DDP wraps the model
    model = DistributedDataParallel(
        gpt.config, DistributedDataParallelConfig(), Float16Module(gpt.config, gpt)
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, bf16=True), [model])

    with WeightSync([model], plan, [SGLangEngine(url)], hf) as sync:  # NVFP4: on every rank
        for _ in range(steps):
            update = sync.update()  # NVFP4: sends the weights, and checks that they arrived
            responses, sampled = sample(url)
            rewards = (responses % 2 == 0).float().mean(1)
            optimizer.zero_grad()
            gap = (backward(model, responses, rewards) - sampled).abs().mean()
            optimizer.step()
            if dist.get_rank() == 0:
                print(
                    f"version {update.version}  check {update.checks[0]}  "
                    f"reward {rewards.mean():.3f}  logprob gap {gap:.4f}"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("export", help="The folder that the server was started on.")
    parser.add_argument("url", help="The server's address.")
    parser.add_argument("--recipe", default="nvfp4-rl", help="The recipe of that export.")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    with megatron_on_cpu():  # does nothing where there is a GPU
        train(**vars(arguments))
    dist.destroy_process_group()
