"""`train`: a single-turn GRPO loop on Megatron's model, optimizer and checkpoints."""

from megatron_nvfp4.tasks.rewards import find_reward, register_reward

__all__ = ["find_reward", "register_reward"]
