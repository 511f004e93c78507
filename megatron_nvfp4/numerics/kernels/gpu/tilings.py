"""The tilings of the experts' products: Hopper's, or those that `megatron-nvfp4 tune` found for this GPU."""

import json
import os
import re
from functools import cache
from pathlib import Path

import torch

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.numerics.kernels.gpu.hardware import hardware
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling

VERSION = 2
# The narrow kernel's jobs, by the most rows that the average expert may have. Beyond them it pays to
# widen the weights once, in memory.
NARROW = {"token": 0.125, "decode": 12, "group": 24, "batch": 64, "prefill": 640}
_DEFAULTS = {
    "token": Tiling(16, 64, 256, warps=4, stages=3),
    "decode": Tiling(16, 64, 256, warps=4, stages=3),
    "group": Tiling(32, 128, 128, warps=4, stages=3),
    "batch": Tiling(64, 128, 64, warps=4, stages=4),
    "prefill": Tiling(128, 128, 64, warps=4, stages=4),
    "wide": Tiling(128, 128, 64, warps=4, stages=2),
}
_HOPPER = {
    # Programs that start early crowd onto whichever multiprocessors are free. Only two of these fit on one.
    "token": Tiling(16, 64, 512, warps=4, stages=3),
    "wide": Tiling(128, 256, 64, warps=8, stages=4),
}
# A short sum, as in most models' fc2, wants more and smaller steps than these tilings take.
_SHORT = 1024
_FOR_SHORT_SUMS = {
    _HOPPER["token"]: Tiling(16, 64, 256, warps=4, stages=4),
    _DEFAULTS["decode"]: Tiling(16, 128, 128, warps=4, stages=3),
}


def fitted(tiling: Tiling, length: int) -> Tiling:
    return _FOR_SHORT_SUMS.get(tiling, tiling) if length <= _SHORT else tiling


def job_for(rows: int, experts: int, device: torch.device) -> str:
    # Elsewhere Triton groups a sum's terms by the operands' stored type, so the two kernels would differ.
    last = "wide" if hardware(device)[0] in (9, 10) else "prefill"
    return next((job for job, most in NARROW.items() if rows <= most * experts), last)


@cache
def tilings(device: torch.device) -> dict[str, Tiling]:
    """The defaults fit any GPU's shared memory."""
    return _DEFAULTS | (_HOPPER if hardware(device)[0] == 9 else {}) | _tuned(tuned_file(device))


def tuned_file(device: torch.device) -> Path:
    name = re.sub(r"\W+", "-", str(torch.cuda.get_device_properties(device).name))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron_nvfp4", f"{name}.json")


def _tuned(file: Path) -> dict[str, Tiling]:
    try:
        stored = json.loads(file.read_bytes())
        if stored["version"] not in (1, VERSION):
            raise ValueError(f"it has version {stored['version']}")
        # Version 1's other tilings were for a narrow kernel that needed less shared memory.
        jobs = _DEFAULTS if stored["version"] == VERSION else ["wide"]
        return {job: Tiling(*map(int, stored["tilings"][job])) for job in jobs}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the tilings in {file}: {error!r}. Delete the file.") from None
