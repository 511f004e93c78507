"""How an update travels from a trainer's ranks to an engine's. Both sides use it, so it has no Megatron."""
