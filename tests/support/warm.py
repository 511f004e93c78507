"""Imported once by the process that test ranks fork from. One short run loads all that is loaded lazily."""

import gc
import os
import tempfile
from contextlib import redirect_stderr
from importlib import import_module
from io import StringIO
from pathlib import Path

from megatron_nvfp4.trainer.notices import silence_upstream_notices

# No GPU, so that these tests are the same on every machine; and no threads, which a fork would lose.
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
# PyTorch logs the last 2,000 collectives, which looks like a leak until that log is full. It reads this once.
os.environ["TORCH_FR_BUFFER_SIZE"] = "16"
silence_upstream_notices()
for family in ("qwen2_moe", "qwen3_moe", "granitemoe"):
    import_module(f"transformers.models.{family}.modeling_{family}")
# `train` needs 0.21, and tests/interop/test_hosts.py also starts ranks on older releases.
if import_module("megatron.core").package_info.MINOR >= 21:
    import_module("megatron.training")
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        import_module("tests.support.runs").train(Path(folder), "steps=1")
else:
    import_module("tests.sync.cases")
# A rank that collected one of this process's gloo groups would wait for ever for its threads.
gc.collect()
gc.freeze()
