"""What the trainer tells its user, and the start-up messages of other libraries that it holds back."""

import logging
import warnings


def announce(message: str) -> None:
    """Logs at WARNING, the lowest level that Python shows when a program has not set up logging."""
    logging.getLogger("megatron_nvfp4.trainer").warning(message, extra={"announcement": True})


def silence_upstream_notices() -> None:
    """Megatron announces every optional package it lacks; none of that concerns a user of `train`."""
    warnings.filterwarnings("ignore", module=r"(megatron|torch|transformers)\.")
    warnings.filterwarnings("ignore", message=r".*(Apex|Transformer ?Engine|absl)")
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
