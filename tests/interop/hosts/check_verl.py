"""verl's own config, plugin loading, Megatron engine, weight export and rollout worker, without Ray."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, AsyncMock, patch

import pytest
import torch

from megatron_nvfp4.trainer.quantize.apply import applied_to
from tests.interop.hosts import rollouts
from tests.interop.te.without_gpu import blackwell
from tests.support.models import config_of, save_model_of

pytestmark = pytest.mark.filterwarnings("ignore")

ENGINE = "actor_rollout_ref.actor.megatron"
# What needs a GPU: fused kernels, and the optimizer.
ON_A_CPU = [
    f"{ENGINE}.forward_only=true",
    f"{ENGINE}.use_remove_padding=false",
    *(
        f"++{ENGINE}.override_transformer_config.{name}=false"
        for name in ("apply_rope_fusion", "moe_permute_fusion", "gradient_accumulation_fusion")
    ),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model's folder, and verl's config under the overrides of `emit`."""
    config = config_of("qwen3_moe", vocab_size=128, mlp_only_layers=[])
    weights = save_model_of(tmp_path_factory.mktemp("verl") / "model", config)
    rollouts.save_tokenizer(weights)
    settings = rollouts.emitted("verl", weights)
    os.environ["MEGATRON_NVFP4_RECIPE"] = settings.env["MEGATRON_NVFP4_RECIPE"]  # the one variable

    import verl
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        words = [
            "model_engine=megatron",
            f"actor_rollout_ref.model.path={weights}",
            *ON_A_CPU,
            *settings.args,
        ]
        config = compose("ppo_trainer", [*words, "actor_rollout_ref.rollout.name=vllm"])
    assert dict(config.ray_kwargs.ray_init.runtime_env.env_vars) == settings.env
    return weights, config.actor_rollout_ref


def build_engine(config):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine import EngineRegistry

    actor = config.actor
    parts = map(omega_conf_to_dataclass, (config.model, actor.megatron, actor.optim, actor.checkpoint))
    engine = EngineRegistry.new("language_model", "megatron", *parts)
    engine.initialize()
    return engine


@pytest.fixture
def on_a_cpu():
    stand_ins = {"current_device": lambda: "cpu", "device_count": lambda: 1, "mem_get_info": lambda: (0, 0)}
    stand_ins |= {"memory_allocated": lambda: 0, "memory_reserved": lambda: 0}
    with blackwell(), patch.multiple("torch.cuda", synchronize=DEFAULT, ipc_collect=DEFAULT, **stand_ins):
        yield


def test_vllm_holds_the_engine_s_bytes(job, tmp_path, on_a_cpu):
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    (weights, config), address = job, f"ipc://{tmp_path}/weights"
    extension = "verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension"
    flags = [f"--{name}={value}" for name, value in config.rollout.engine_kwargs.vllm.items()]

    def update(tensors):
        vllm.start("update_weights_from_ipc", use_shm=True)
        sender = BucketedWeightSender(address, use_shm=True)
        sender.bucket_size = 40_000  # so that some gates and ups travel apart
        asyncio.run(sender.async_send_weights(tensors))
        vllm.result()
        return vllm.call("bytes_served")

    with rollouts.vllm_worker(extension, address, weights, flags, {}) as vllm:
        engine = build_engine(config)
        assert applied_to(engine.module).numbered.plan.recipe.name == rollouts.RECIPE
        vllm.call("monkey_patch_model", vocab_size=128)
        with pytest.raises(RuntimeError, match="without the trainer's digests"):
            update(engine.bridge.export_hf_weights(engine.module))  # as if our plugin had failed to load
        for _ in range(2):
            rollouts.assert_holds_trainer_s_experts(
                update(engine.get_per_tensor_param()[0]), engine.module, weights
            )
            assert vllm.log.read_text().count(rollouts.PROVED) == 1
            for parameter in engine.module[0].parameters():
                parameter.data += torch.randn_like(parameter) * 0.01


def test_sglang_by_verl_s_own_metric_of_the_mismatch(job, on_a_cpu, monkeypatch):
    from verl import DataProto
    from verl.utils import tensordict_utils
    from verl.utils.config import omega_conf_to_dataclass
    from verl.utils.debug.metrics import calculate_debug_metrics
    from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

    weights, config = job
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in config.rollout.engine_kwargs.sglang.items()
    ]
    with rollouts.sglang_server(weights, [*flags, "--load-format", config.rollout.load_format], {}) as server:
        engine = build_engine(config)
        rollouts.share_cpu_tensors_with_sglang(monkeypatch)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("RAY_LOCAL_WORLD_SIZE", "1")
        address = SimpleNamespace(remote=AsyncMock(return_value=("127.0.0.1", server.wait().port)))
        monkeypatch.setattr("ray.get_actor", lambda _: SimpleNamespace(get_server_address=address))
        monkeypatch.setattr(
            f"{ServerAdapter.__module__.rpartition('.')[0]}.http_server_engine.ServerArgs", plain_args
        )
        adapter = ServerAdapter(*map(omega_conf_to_dataclass, (config.rollout, config.model)), None)
        asyncio.run(adapter.update_weights(engine.get_per_tensor_param()[0]))

        prompts = torch.randint(1, 128, (8, 4))
        sampling = {"max_new_tokens": 16, "ignore_eos": True}
        body = {"input_ids": prompts.tolist(), "sampling_params": sampling, "return_logprob": True}
        drawn = [answer["meta_info"]["output_token_logprobs"] for answer in server.post("generate", body)]
        assert rollouts.PROVED in server.log.read_text()
    sampled, responses = (torch.tensor([[step[field] for step in one] for one in drawn]) for field in (0, 1))

    def mismatch(engine):
        tokens = torch.nested.as_nested_tensor(list(torch.cat([prompts, responses], 1)), layout=torch.jagged)
        batch = tensordict_utils.get_tensordict(
            {"input_ids": tokens, "loss_mask": torch.ones_like(tokens)},
            {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 4},
        )
        trained = torch.stack([row[3:-1] for row in engine.infer_batch(batch)["model_output"]["log_probs"]])
        tensors = {"rollout_log_probs": sampled, "old_log_probs": trained.float(), "responses": responses}
        metrics = calculate_debug_metrics(DataProto.from_dict(tensors | {"response_mask": responses >= 0}))
        return metrics["training/rollout_probs_diff_mean"]

    monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", "bf16")
    found = mismatch(engine), mismatch(build_engine(config))
    print("With the recipe on both sides, and with a BF16 trainer:", found)
    assert found[0] < found[1] / 2


def plain_args(**given):
    """verl's client keeps its address in SGLang's ServerArgs, which look for a GPU."""
    return SimpleNamespace(node_rank=0, **given)
