"""The server of an SGLang release before 1.0, on a CPU."""

import multiprocessing
import runpy

import torch
from sglang.srt.model_executor.model_runner import ModelRunner

from tests.interop import sglang_memory_saver

sglang_memory_saver.install()
stock_tensor = torch.tensor
torch.tensor = lambda *given, pin_memory=False, **options: stock_tensor(*given, **options)
torch.Tensor.cuda = torch.Tensor.cpu = lambda tensor: tensor.clone()  # for /weights_checker's snapshot
# It wants cores of its own for each rank.
ModelRunner.init_threads_binding = lambda runner: setattr(runner, "local_omp_cpuid", "all")

if __name__ == "__main__":
    # SGLang spawns its processes for CUDA's sake. Forked, they need not import everything again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
