"""Clients of rollout engines, which take weight updates and generate. Imports no Megatron."""
