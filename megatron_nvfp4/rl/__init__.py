"""`train`: a single-turn GRPO loop on Megatron's model, optimizer and checkpoints."""

from megatron_nvfp4.tasks.rewards import register_reward

__all__ = ["register_reward"]
