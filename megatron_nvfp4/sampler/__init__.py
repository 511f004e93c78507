"""The built-in engine, a transformers model. Imports no Megatron."""
