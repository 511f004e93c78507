"""vLLM's weight-update protocol."""
