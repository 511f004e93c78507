"""Reads a checkpoint as an engine would, from its JSON files, headers and scales."""
