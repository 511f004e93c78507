"""A compact GRPO loop: the smallest honest one that proves a recipe."""

from megatron_nvfp4.tasks.rewards import register_reward

__all__ = ["register_reward"]
