"""Builds a `GPTModel` for a family, and fills it with its starting weights."""
