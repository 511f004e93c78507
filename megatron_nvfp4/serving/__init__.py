"""The plugin inside an engine's process: it computes a recipe, takes updates and digests weights."""
