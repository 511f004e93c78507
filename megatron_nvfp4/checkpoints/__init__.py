"""Weights on disk: Hugging Face's and Megatron's checkpoints, and exports. Imports no Megatron."""
