"""Our worker, constructed by NeMo-RL's own code from its own example config, and its refit. No Ray."""

import inspect
import os
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

from megatron_nvfp4 import InputError
from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.trainer.quantize import triton_backend
from tests.interop.gloo_for_nccl import Communicator
from tests.interop.hosts import rollouts
from tests.interop.hosts.absent import mock_packages
from tests.interop.hosts.verl_job import save_tokenizer
from tests.interop.te.without_gpu import blackwell
from tests.support.models import config_of, save_model_of

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = """
    policy.sequence_packing.enabled=false policy.megatron_cfg.apply_rope_fusion=false
    policy.megatron_cfg.moe_permute_fusion=false policy.megatron_cfg.gradient_accumulation_fusion=false
    policy.logprob_batch_size=1 ++policy.megatron_cfg.train_iters=2
    ++policy.megatron_cfg.checkpoint.async_save=false
    policy.megatron_cfg.distributed_data_parallel_config.overlap_param_gather=false
"""
REFUSED_WITH_THE_PLUGIN = [
    ({"backend": "trtllm"}, "samples without the serving plugin"),
    ({"refit_transport": "nccl_reshard"}, "sends shards or differences"),
    ({"refit_cfg": {"nixl": {"shard_expert_weights": True}}}, "sends shards or differences"),
]
REFUSED_WITHOUT_IT = [
    ({}, "and the rollout engine BF16"),
    ({"backend": "trtllm"}, "and the rollout engine BF16"),
    ({"vllm_cfg": {"precision": "fp8"}}, "and the rollout engine FP8"),
]


class CpuAsDeviceZero(str):
    def __new__(cls):
        return super().__new__(cls, "cpu")

    def __eq__(self, other):
        return other in (0, "cpu")

    __hash__ = str.__hash__


def policy_config(model, overrides):
    import nemo_rl
    from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
    from omegaconf import OmegaConf

    register_omegaconf_resolvers()
    config = load_config(Path(nemo_rl.__file__).parents[1] / "examples/configs/grpo_math_1B_megatron.yaml")
    config = parse_hydra_overrides(config, [f"policy.model_name={model}", *SETTINGS.split(), *overrides])
    return OmegaConf.to_container(config.policy, resolve=True)


def test_the_worker_runs_the_recipe_and_vllm_holds_its_bytes(tmp_path, monkeypatch, caplog):
    mock_packages("mlflow", "swanlab")
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    overrides = rollouts.emitted("nemo-rl", weights).args
    monkeypatch.setenv(*rollouts.PORTABLE_BACK_END)  # its TransformerEngine is too old for `te`
    monkeypatch.setenv("NRL_MEGATRON_CHECKPOINT_DIR", str(tmp_path / "imported"))

    import numpy as np
    from nemo_rl.distributed.batched_data_dict import BatchedDataDict
    from nemo_rl.distributed.named_sharding import NamedSharding
    from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
    from nemo_rl.models.policy.workers import megatron_policy_worker as theirs
    from ray import cloudpickle

    from megatron_nvfp4.hosts import register_nemo_rl_worker
    from megatron_nvfp4.hosts.nemo_rl import PolicyWorker

    config = policy_config(weights, overrides)
    for name, value in config["megatron_cfg"]["env_vars"].items():  # as Ray would
        monkeypatch.setenv(name, value)
    register_nemo_rl_worker()
    assert "mcore" in get_actor_python_env("megatron_nvfp4.hosts.nemo_rl.PolicyWorker")

    # These ask Ray and the GPU's driver for a device, start NCCL, and edit TransformerEngine's files.
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [0])
    monkeypatch.setattr("megatron.bridge.training.initialize.compile_helpers", lambda: None)
    monkeypatch.setattr("nemo_rl.models.megatron.setup.set_jit_fusion_options", lambda *_: None)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("nemo_rl.distributed.numa_utils.bind_to_gpu_numa", lambda _: None)
    for name in ("log_gpu_memory_diagnostics", "setup_distributed", "apply_transformer_engine_patch"):
        monkeypatch.setattr(theirs, name, lambda **_: None)

    axes = ["pipeline_parallel", "data_parallel", "context_parallel", "tensor_parallel"]
    sharding = NamedSharding(np.zeros((1, 1, 1, 1), int), axes)
    generation, address = config["generation"], f"ipc://{tmp_path}/weights"
    extension = "nemo_rl.models.generation.vllm.vllm_backend.VllmInternalWorkerExtension"
    flags = ["--quantization", generation["vllm_kwargs"]["quantization"]]
    engine = rollouts.vllm_worker(extension, address, weights, flags, generation["vllm_cfg"]["env_vars"])
    with engine as vllm, blackwell(), patch("torch.cuda.current_device", CpuAsDeviceZero):
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        # Ray sends the class to its workers by value.
        worker_class = cloudpickle.loads(cloudpickle.dumps(PolicyWorker.__ray_metadata__.modified_class))

        def build(**changes):
            changed = config | {"generation": generation | changes}
            options = {"init_optimizer": False, "worker_sharding_annotations": sharding}
            return worker_class(changed, save_tokenizer(weights), **options)

        for changes, message in REFUSED_WITH_THE_PLUGIN:
            with pytest.raises(InputError, match=message):
                build(**changes)
        for changes, message in REFUSED_WITHOUT_IT:
            with patch.dict(os.environ), pytest.raises(InputError, match=message):
                del os.environ["MEGATRON_NVFP4_ROLLOUT"]
                build(**changes)
        worker = build()
        assert caplog.text.count("on the reference back end") == 3  # the import, the policy, the reference
        batch = BatchedDataDict(input_ids=torch.randint(128, (2, 11)), input_lengths=torch.tensor([11, 11]))
        with patch.object(triton_backend, "packed_weights", wraps=triton_backend.packed_weights) as packing:
            before = worker.get_logprobs(data=batch)["logprobs"]
        assert packing.call_count == 2 * 3 * 2
        for name, parameter in worker.model.named_parameters():
            parameter.data *= -8 if ".experts." in name else 1
        assert (worker.get_logprobs(data=batch)["logprobs"] - before).abs().mean() > 0.1
        assert torch.equal(worker.get_reference_policy_logprobs(data=batch)["reference_logprobs"], before)

        # Its buffers would be in GPU memory.
        torch.multiprocessing.set_sharing_strategy("file_system")
        monkeypatch.setattr("torch.cuda.current_stream", MagicMock())
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        worker.get_zmq_address = lambda: address
        joined = in_background(lambda: Communicator(tmp_path / "group", 0))
        vllm.call("join", meeting=tmp_path / "group")
        worker.model_update_group = joined.result()
        for step, is_colocated in enumerate([False, False, True, True]):
            if step % 2 == 0:
                vllm.call("prepare_refit_info", state_dict_info=worker.prepare_refit_info())
            vllm.call("lose_weights")
            if is_colocated:
                vllm.start("update_weights_via_ipc_zmq")
                worker.stream_weights_via_ipc_zmq(buffer_size_bytes=80_000)
            else:
                vllm.start("update_weights_from_collective")
                worker.broadcast_weights_for_collective(buffer_size_bytes=40_000)
            assert vllm.result() is True, vllm.log.read_text()
            rollouts.assert_holds_trainer_s_experts(vllm.call("bytes_served"), [worker.model], weights)
            assert vllm.log.read_text().count(rollouts.PROVED) == 1
            for parameter in worker.model.parameters():
                parameter.data += torch.randn_like(parameter) * 0.01


def test_the_driver_gives_an_unedited_script_our_worker(tmp_path, monkeypatch):
    mock_packages("mlflow", "swanlab")
    from nemo_rl.models.policy.lm_policy import Policy

    from megatron_nvfp4.hosts import nemo_rl_driver

    given, script = {}, tmp_path / "run_grpo.py"
    assert "worker_extension_cls_fqn" in inspect.signature(Policy.__init__).parameters
    script.write_text(
        "import sys\nfrom nemo_rl.models.policy.lm_policy import Policy\nPolicy(config=sys.argv[1:])"
    )
    monkeypatch.setattr(Policy, "__init__", lambda self, **options: given.update(options))
    monkeypatch.setattr("sys.argv", ["driver", str(script), "++a=1"])
    nemo_rl_driver.main()
    assert given == {
        "config": ["++a=1"],
        "worker_extension_cls_fqn": "megatron_nvfp4.hosts.nemo_rl.PolicyWorker",
    }
