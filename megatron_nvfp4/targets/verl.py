"""verl: overrides under which its Megatron engine and either rollout engine load this package."""

from megatron_nvfp4.targets.engine import PLUGIN, rollout_settings
from megatron_nvfp4.targets.hydra import Keys, overrides
from megatron_nvfp4.targets.settings import Request, Settings
from megatron_nvfp4.targets.sglang import has_shared_experts

ROOT = "actor_rollout_ref"
ACTOR, ROLLOUT = f"{ROOT}.actor", f"{ROOT}.rollout"
VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"


def emit_verl(request: Request) -> Settings:
    """verl has no NVFP4 training of its own, so there is only the plugin."""
    both = rollout_settings("vllm", request)
    keys: Keys = {
        **{f"{VARIABLES}.{name}": value for name, value in both.env.items()},
        f"{ACTOR}.megatron.dtype": "bfloat16",
        f"{ACTOR}.megatron.expert_tensor_parallel_size": 1,
        f"{ROLLOUT}.dtype": "bfloat16",
        f"{ROLLOUT}.calculate_log_probs": True,  # for its metric of the mismatch
        f"{ROLLOUT}.data_parallel_size": 1,
        f"{ROLLOUT}.tensor_model_parallel_size": request.engine_gpus,
        f"{ROLLOUT}.expert_parallel_size": request.engine_gpus,
        f"{ROLLOUT}.engine_kwargs.vllm.quantization": PLUGIN,
        f"{ROLLOUT}.engine_kwargs.sglang.moe_runner_backend": "triton",
    }
    if has_shared_experts(request):
        keys[f"{ROLLOUT}.engine_kwargs.sglang.disable_shared_experts_fusion"] = True
    note = "Append the overrides to `python -m verl.trainer.main_ppo model_engine=megatron`."
    return both + Settings(args=overrides(keys), notes=[note])
