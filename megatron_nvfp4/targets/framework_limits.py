"""The settings of verl, miles and NeMo-RL under which a recipe would not reach both sides.

`audit` and the frameworks' entry points both ask here.
"""

from collections.abc import Callable, Iterator

from megatron_nvfp4.errors import Refusal

VERL_ROLLOUT = "actor_rollout_ref.rollout.name"
VERL_TRANSPORT = "actor_rollout_ref.rollout.checkpoint_engine.backend"
MILES_TRANSPORT = "--update-weight-transfer-mode"

_PIECES = "sends shards or differences, and the serving plugin quantizes whole BF16 tensors"
_NO_PLUGIN = "samples without the serving plugin, so the recipe would reach only the trainer"
# For each setting: why it is refused, the remedy, and the values that are.
FRAMEWORK_LIMITS: dict[str, dict[str, tuple[str, ...]]] = {
    "verl": {
        "actor_rollout_ref.actor.strategy": (
            *(
                "has no Megatron model, so the recipe would reach only the engine",
                "Use model_engine=megatron",
            ),
            *("fsdp", "fsdp2", "veomni", "torchtitan"),
        ),
        VERL_ROLLOUT: (_NO_PLUGIN, "Use vllm or sglang", "trtllm"),
        VERL_TRANSPORT: (_PIECES, "Use naive or nccl", "delta_sharded"),
    },
    "miles": {MILES_TRANSPORT: (_PIECES, "Use broadcast, or --colocate", "p2p", "disk-delta")},
    "nemo-rl": {
        "policy.generation.backend": (_NO_PLUGIN, "Use vllm", "sglang", "trtllm", "dynamo"),
        "policy.generation.refit_transport": (
            *(_PIECES, "Set it to null"),
            *("nccl_reshard", "vllm_s3_sparse", "vllm_zmq_sparse"),
        ),
        "policy.generation.refit_cfg.nixl.shard_expert_weights": (_PIECES, "Set it to false", "true"),
    },
}


def framework_refusals(framework: str, value_of: Callable[[str], object]) -> Iterator[Refusal]:
    """For a job whose engines have the plugin. `value_of` gives None for a setting that it does not know."""
    for setting, (reason, remedy, *refused) in FRAMEWORK_LIMITS[framework].items():
        if (value := str(value_of(setting)).lower()) in refused:
            yield Refusal(f"{framework} with {setting}={value} {reason}", remedy)


def require_within_framework_limits(framework: str, value_of: Callable[[str], object]) -> None:
    for refusal in framework_refusals(framework, value_of):
        raise refusal
