"""Weights as bytes, for export and sync alike. Imports no Megatron."""
