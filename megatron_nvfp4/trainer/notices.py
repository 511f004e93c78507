"""Keeps upstream's start-up chatter out of our commands' output."""

import logging
import warnings


def silence_upstream_notices() -> None:
    """Megatron announces every optional package it lacks; none of that concerns a user of `train`."""
    warnings.filterwarnings("ignore", module=r"(megatron|torch|transformers)\.")
    warnings.filterwarnings("ignore", message=r".*(Apex|Transformer ?Engine|absl)")
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
