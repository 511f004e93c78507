"""Imports SGLang and the serving plugin. SGLang's kernels need a GPU, so a job's `doctor` checks the rest."""

from importlib.metadata import entry_points

import sglang

import megatron_nvfp4.serving.served_model
import megatron_nvfp4.transfer.receiver

[plugin] = entry_points(group="sglang.srt.plugins", name="megatron_nvfp4")
plugin.load()
print(f"SGLang {sglang.__version__} finds the serving plugin in {megatron_nvfp4.__path__[0]}.")
