"""Our worker, constructed by NeMo-RL's own code from its own example config, without a Ray cluster."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.interop.hosts.absent import mock_packages
from tests.interop.te.without_gpu import PRODUCTS, blackwell
from tests.support.models import config_of, save_model_of

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = """
    policy.sequence_packing.enabled=false policy.megatron_cfg.apply_rope_fusion=false
    policy.megatron_cfg.moe_permute_fusion=false policy.megatron_cfg.gradient_accumulation_fusion=false
    policy.logprob_batch_size=1 ++policy.megatron_cfg.train_iters=2
    ++policy.megatron_cfg.checkpoint.async_save=false
    policy.megatron_cfg.distributed_data_parallel_config.overlap_param_gather=false
"""


class CpuAsDeviceZero(str):
    def __new__(cls):
        return super().__new__(cls, "cpu")

    def __eq__(self, other):
        return other in (0, "cpu")

    __hash__ = str.__hash__


def policy_config(model):
    import nemo_rl
    from nemo_rl.utils.config import load_config, parse_hydra_overrides, register_omegaconf_resolvers
    from omegaconf import OmegaConf

    register_omegaconf_resolvers()
    config = load_config(Path(nemo_rl.__file__).parents[1] / "examples/configs/grpo_math_1B_megatron.yaml")
    config = parse_hydra_overrides(config, [f"policy.model_name={model}", *SETTINGS.split()])
    return OmegaConf.to_container(config.policy, resolve=True)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(128)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_the_worker_imports_a_model_builds_policy_and_reference_and_scores(tmp_path, monkeypatch, caplog):
    mock_packages("mlflow", "swanlab")
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    monkeypatch.setenv("MEGATRON_NVFP4_RECIPE", "nvfp4-rl-vllm")
    monkeypatch.setenv("NRL_MEGATRON_CHECKPOINT_DIR", str(tmp_path / "imported"))

    import numpy as np
    from nemo_rl.distributed.batched_data_dict import BatchedDataDict
    from nemo_rl.distributed.named_sharding import NamedSharding
    from nemo_rl.distributed.ray_actor_environment_registry import get_actor_python_env
    from nemo_rl.models.policy.workers import megatron_policy_worker as theirs

    from megatron_nvfp4.hosts import register_nemo_rl_worker
    from megatron_nvfp4.hosts.nemo_rl import PolicyWorker

    register_nemo_rl_worker()
    assert "mcore" in get_actor_python_env("megatron_nvfp4.hosts.nemo_rl.PolicyWorker")

    # These ask Ray and the GPU's driver for a device, start NCCL, and edit TransformerEngine's files.
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [0])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("megatron.bridge.training.initialize.compile_helpers", lambda: None)
    monkeypatch.setattr("nemo_rl.models.megatron.setup.set_jit_fusion_options", lambda *_: None)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("nemo_rl.distributed.numa_utils.bind_to_gpu_numa", lambda _: None)
    for name in ("log_gpu_memory_diagnostics", "setup_distributed", "apply_transformer_engine_patch"):
        monkeypatch.setattr(theirs, name, lambda **_: None)

    axes = ["pipeline_parallel", "data_parallel", "context_parallel", "tensor_parallel"]
    sharding = NamedSharding(np.zeros((1, 1, 1, 1), int), axes)
    with blackwell(), patch("torch.cuda.current_device", CpuAsDeviceZero):
        worker = PolicyWorker.__ray_metadata__.modified_class(
            policy_config(weights),
            save_tokenizer(weights),
            init_optimizer=False,
            worker_sharding_annotations=sharding,
        )
        assert caplog.text.count("on the te back end") == 3  # the import, the policy and the reference
        batch = BatchedDataDict(input_ids=torch.randint(128, (2, 11)), input_lengths=torch.tensor([11, 11]))
        PRODUCTS.clear()
        before = worker.get_logprobs(data=batch)["logprobs"]
        assert sum(product.recipe is not None for product in PRODUCTS) == 2 * 3 * 4 * 2
        for name, parameter in worker.model.named_parameters():
            parameter.data *= -8 if ".experts." in name else 1
        assert (worker.get_logprobs(data=batch)["logprobs"] - before).abs().mean() > 0.1
        assert torch.equal(worker.get_reference_policy_logprobs(data=batch)["reference_logprobs"], before)
