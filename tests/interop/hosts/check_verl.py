"""verl's own config, plugin loading, Megatron engine, loss, weight export and rollout worker, without Ray."""

import asyncio
import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, AsyncMock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4 import InputError, RunError, apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.trainer.quantize.apply import applied_to
from megatron_nvfp4.trainer.ranks import gather_from_all, process_group
from tests.interop.hosts import rollouts
from tests.interop.hosts.verl_job import MISMATCH, STEPS, VOCABULARY, write_job
from tests.interop.te.without_gpu import blackwell
from tests.serving.test_quantize_on_receipt import Server
from tests.support.models import megatron_model
from tests.sync.cases import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")

ENGINE = "actor_rollout_ref.actor.megatron"
# What needs a GPU: fused kernels, and a place to offload from.
ON_A_CPU = [
    *(f"{ENGINE}.{name}=false" for name in ("use_remove_padding", "param_offload", "optimizer_offload")),
    *(
        f"++{ENGINE}.override_transformer_config.{name}=false"
        for name in ("apply_rope_fusion", "moe_permute_fusion", "gradient_accumulation_fusion")
    ),
]


def composed(folder, engine, *more):
    """The model's folder, and verl's config for the job that runs on a GPU."""
    weights, settings, overrides = write_job(folder, engine)
    os.environ["MEGATRON_NVFP4_RECIPE"] = settings.env["MEGATRON_NVFP4_RECIPE"]  # the one variable

    import verl
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = compose("ppo_trainer", [*overrides, *more])
    assert dict(config.ray_kwargs.ray_init.runtime_env.env_vars) == settings.env
    return weights, config


def build_engine(config):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine import EngineRegistry

    actor = config.actor
    actor.optim.total_training_steps = STEPS  # as the trainer does
    parts = map(omega_conf_to_dataclass, (config.model, actor.megatron, actor.optim, actor.checkpoint))
    engine = EngineRegistry.new("language_model", "megatron", *parts)
    engine.initialize()
    return engine


@pytest.fixture
def sizes():
    return {}


@pytest.fixture
def on_a_cpu(monkeypatch, sizes):
    stand_ins = {"current_device": lambda: "cpu", "device_count": lambda: 1, "mem_get_info": lambda: (0, 0)}
    stand_ins |= {"memory_allocated": lambda: 0, "memory_reserved": lambda: 0}
    rollouts.pytorch_s_optimizer(monkeypatch)
    stand_ins |= dict.fromkeys(("synchronize", "ipc_collect"), DEFAULT)
    with blackwell(**sizes), patch.multiple("torch.cuda", **stand_ins):
        yield


def batch_of(prompts, responses, **more):
    from verl.utils.tensordict_utils import get_tensordict

    tokens = torch.cat([prompts, responses], 1)
    tensors = {"input_ids": tokens, "prompts": prompts, "responses": responses, **more}
    tensors |= dict.fromkeys(("loss_mask", "response_mask"), torch.ones_like(responses))
    settings = {"temperature": 1.0, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 4}
    return get_tensordict(
        {
            name: torch.nested.as_nested_tensor(list(one), layout=torch.jagged)
            for name, one in tensors.items()
        },
        settings | {"global_batch_size": len(tokens)},
    )


def logprobs_of(engine, prompts, responses):
    with engine.eval_mode():
        output = engine.infer_batch(batch_of(prompts, responses)).get("model_output")
    rows = [output and torch.stack([row[prompts.shape[1] - 1 : -1] for row in output["log_probs"]]).float()]
    dist.broadcast_object_list(rows, dist.get_world_size() - 1)  # the last pipeline stage has them
    return rows[0]


def take_step(engine, config, prompts, responses):
    """With verl's own loss and Megatron's distributed optimizer. Returns how far the logprobs moved."""
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.utils.losses import ppo_loss

    before = logprobs_of(engine, prompts, responses)
    advantages = responses % 2 - 0.5
    batch = batch_of(prompts, responses, old_log_probs=before, ref_log_prob=before, advantages=advantages)
    with engine.train_mode():
        engine.train_batch(batch, partial(ppo_loss, config=omega_conf_to_dataclass(config.actor)))
    engine.lr_scheduler_step()
    moved = logprobs_of(engine, prompts, responses) - before
    assert (moved * advantages).mean() > 0
    return moved.abs().mean()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_vllm_s_environment_accepts_the_job_for_a_gpu(tmp_path, engine):
    """All that `main_ppo` does with its config before it asks Ray for a GPU, and the workers' own parsing."""
    _, config = composed(tmp_path, engine)
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.trainer.ppo.utils import create_rl_dataset, need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config
    from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder
    from verl.workers.rollout import get_rollout_class

    assert need_reference_policy(config) and not need_critic(config)
    validate_config(config, use_reference_policy=True, use_critic=False)
    model, rollout = map(omega_conf_to_dataclass, map(config.actor_rollout_ref.get, ("model", "rollout")))
    assert rollout.calculate_log_probs and rollout.free_cache_engine
    prompts = create_rl_dataset(config.data.train_files, config.data, model.tokenizer, None)
    builder = create_continuous_token_builder(model.tokenizer, hf_model_type=model.hf_config.model_type)
    assert builder.build_initial_tokens(prompts[0]["raw_prompt"]) == [1, 3, 40, 2]
    response = model.tokenizer.decode([5, VOCABULARY - 2, VOCABULARY - 1])
    assert get_custom_reward_fn(config)(solution_str=response, data_source="") == 0.5
    with pytest.raises(InputError, match="trtllm samples without the serving plugin"):
        get_rollout_class("trtllm")(config=rollout)


def test_vllm_and_the_actor_get_the_variable_on_a_running_ray_cluster(tmp_path, monkeypatch):
    _, config = composed(tmp_path, "vllm")
    from verl.trainer.constants_ppo import RAY_JOB_CONFIG_JSON_ENV_VAR, get_ppo_ray_runtime_env

    def ours():
        return {
            name: value
            for name, value in get_ppo_ray_runtime_env(config)["env_vars"].items()
            if "NVFP4" in name
        }

    monkeypatch.delenv("MEGATRON_NVFP4_BACKEND", raising=False)
    assert ours() == {"MEGATRON_NVFP4_RECIPE": "nvfp4-rl", "MEGATRON_NVFP4_ROLLOUT": "1"}
    job = {"runtime_env": {"env_vars": {"MEGATRON_NVFP4_RECIPE": "nvfp4-rl"}}}
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps(job))
    assert ours() == {"MEGATRON_NVFP4_ROLLOUT": "1"}


def test_vllm_holds_the_engine_s_bytes_after_each_step(tmp_path, on_a_cpu, monkeypatch):
    monkeypatch.setenv(*rollouts.PORTABLE_BACK_END)
    weights, config = composed(tmp_path, "vllm", *ON_A_CPU)
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    config, address = config.actor_rollout_ref, f"ipc://{tmp_path}/weights"
    extension = "verl.workers.rollout.vllm_rollout.utils.vLLMColocateWorkerExtension"
    flags = [f"--{name}={value}" for name, value in config.rollout.engine_kwargs.vllm.items()]

    def update(tensors):
        vllm.call("lose_weights")
        vllm.start("update_weights_from_ipc", use_shm=True)
        sender = BucketedWeightSender(address, use_shm=True)
        sender.bucket_size = 40_000  # so that some gates and ups travel apart
        asyncio.run(sender.async_send_weights(tensors))
        vllm.result()
        return vllm.call("bytes_served")

    with rollouts.vllm_worker(extension, address, weights, flags, {}) as vllm:
        engine = build_engine(config)
        assert applied_to(engine.module).numbered.plan.recipe.name == rollouts.RECIPE
        vllm.call("monkey_patch_model", vocab_size=VOCABULARY)
        with pytest.raises(RuntimeError, match="without the trainer's digests"):
            update(engine.bridge.export_hf_weights(engine.module))  # as if our plugin had failed to load
        with pytest.raises(InputError, match="delta_sharded sends shards or differences"):
            engine.prime_delta_snapshots()
        list(engine.get_per_tensor_param()[0])  # for the first group of engines, in separate_async
        served = []
        for _ in range(STEPS):
            # As verl's mooncake and kimi transports do.
            served.append(update((name, one.bfloat16()) for name, one in engine.get_per_tensor_param()[0]))
            rollouts.assert_holds_trainer_s_experts(served[-1], engine.module, weights)
            assert vllm.log.read_text().count(rollouts.PROVED) == 1
            take_step(engine, config, *torch.randint(1, VOCABULARY, (2, 8, 8)))
        assert served[0] != served[1] != served[2]


@pytest.fixture(scope="module")
def ranks():
    with process_group():
        yield


@pytest.mark.parametrize("sizes", [{"expert": 2}, {"pipeline": 2}, {"tensor": 2, "expert": 2}], ids=str)
def test_two_ranks_each_send_an_update_that_its_digests_prove(tmp_path, ranks, on_a_cpu, sizes, monkeypatch):
    """Under torchrun. A colocated engine gets its update from the trainer's rank on its own GPU."""
    monkeypatch.setenv(*rollouts.PORTABLE_BACK_END)
    layout = [f"{ENGINE}.{kind}_model_parallel_size={size}" for kind, size in sizes.items()]
    weights, config = composed(tmp_path, "vllm", *ON_A_CPU, *layout)
    engine = build_engine(config := config.actor_rollout_ref)

    def served():
        update = [(name, tensor.clone()) for name, tensor in engine.get_per_tensor_param()[0]]
        return Server(weights, ranks=2).send(update).serve()

    (from_disk := Server(weights)).ranks[0].begin_checkpoint()
    assert (first := served()) == from_disk.send(tensors_in(weights)).serve()
    batch = torch.randint(1, VOCABULARY, (2, 8, 8), generator=torch.Generator().manual_seed(0))
    take_step(engine, config, *batch)
    ours, theirs = gather_from_all(served())
    assert ours == theirs and all(ours[name] != first[name] for name in first if name.endswith("proj.weight"))


@pytest.fixture
def sglang_job(tmp_path, monkeypatch):
    """SGLang is imported here, before a GPU is pretended."""
    job = composed(tmp_path, "sglang", *ON_A_CPU)
    monkeypatch.setattr("verl.workers.rollout.sglang_rollout.http_server_engine.ServerArgs", plain_args)
    return job


def test_sglang_by_verl_s_own_metric_of_the_mismatch_and_by_ours(sglang_job, on_a_cpu, monkeypatch):
    weights, config = sglang_job
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.rollout import get_rollout_class

    config = config.actor_rollout_ref
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in config.rollout.engine_kwargs.sglang.items()
    ]
    flags += ["--load-format", config.rollout.load_format, "--enable-memory-saver"]

    def client_of(server):
        address = SimpleNamespace(remote=AsyncMock(return_value=("127.0.0.1", server.wait().port)))
        monkeypatch.setattr("ray.get_actor", lambda _: SimpleNamespace(get_server_address=address))
        settings = map(omega_conf_to_dataclass, (config.rollout, config.model))
        return get_rollout_class("sglang")(*settings, None)

    async def hand_over(client):
        await client.release()
        await client.resume(["weights"])
        await client.update_weights(engine.get_per_tensor_param()[0])
        await client.resume(["kv_cache"])

    with_plugin, without = (
        rollouts.sglang_server(weights, flags, variables) for variables in ({}, {"SGLANG_PLUGINS": "other"})
    )
    with with_plugin, without:
        monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", "bf16")
        in_bf16 = build_engine(config)
        monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", rollouts.RECIPE)
        engine = build_engine(config)
        rollouts.share_cpu_tensors_with_sglang(monkeypatch)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("RAY_LOCAL_WORLD_SIZE", "1")
        with pytest.raises(RunError, match="did not confirm"):
            asyncio.run(hand_over(client_of(without)))

        client, prompts = client_of(with_plugin), torch.randint(1, VOCABULARY, (32, 4))
        for step in range(STEPS):
            asyncio.run(hand_over(client))
            sampled, responses = sample(with_plugin, prompts)
            found = mismatch(sampled, logprobs_of(engine, prompts, responses))
            if step == 0:
                ours = mismatch(sampled, logprobs_of_our_trainer(weights, prompts, responses))
                one_sided = mismatch(sampled, logprobs_of(in_bf16, prompts, responses))
                print(f"On the same samples, with our own trainer: {ours}. With verl in BF16: {one_sided}")
                # Outside bitwise mode, roundings that flip 4-bit codes leave any trainer half of BF16's gap.
                assert (found < 1.25 * ours).all() and (1.25 * ours < 0.8 * one_sided).all()
            moved = take_step(engine, config, prompts, responses)
            print(
                f"Step {step}: verl's metric and logprob_gap are {found}. Logprobs then move by {moved:.3f}"
            )
            assert found[1] < moved / 2
        assert with_plugin.log.read_text().count(rollouts.PROVED) == 1


def sample(server, prompts):
    """The responses' logprobs, and the responses."""
    sampling = {"max_new_tokens": 16, "ignore_eos": True}
    body = {"input_ids": prompts.tolist(), "sampling_params": sampling, "return_logprob": True}
    drawn = [answer["meta_info"]["output_token_logprobs"] for answer in server.post("generate", body)]
    return (torch.tensor([[step[field] for step in one] for one in drawn]) for field in (0, 1))


def mismatch(sampled, trained):
    """verl's metric, which compares probabilities, and our `logprob_gap`."""
    from verl import DataProto
    from verl.utils.debug.metrics import calculate_debug_metrics

    tensors = {"rollout_log_probs": sampled, "old_log_probs": trained, "responses": sampled}
    theirs = calculate_debug_metrics(DataProto.from_dict(tensors))[MISMATCH]
    return np.array([theirs, (sampled - trained).abs().mean().item()])


@torch.no_grad()
def logprobs_of_our_trainer(weights, prompts, responses):
    with patch.dict(os.environ):
        for backend in ("FLASH", "FUSED", "UNFUSED"):  # each model sets these for the whole process
            os.environ.pop(f"NVTE_{backend}_ATTN", None)
        chunks = megatron_model(read_model_config(weights), weights=weights)
    apply_recipe(chunks, rollouts.RECIPE, backend="reference", quiet=True)
    logits = chunks[0](torch.cat([prompts, responses[:, :-1]], 1), None, None)[:, prompts.shape[1] - 1 :]
    return logits.float().log_softmax(-1).gather(2, responses[..., None])[..., 0]


def plain_args(**given):
    """verl's client keeps its address in SGLang's ServerArgs, which look for a GPU."""
    return SimpleNamespace(node_rank=0, **given)
