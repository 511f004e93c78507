"""Prompts, rewards and tokenizers. Imports no torch."""
