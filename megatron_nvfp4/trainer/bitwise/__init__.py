"""Bitwise mode in a Megatron model: what it covers, and the forwards that it replaces."""
