"""vLLM's real configuration, plugin loading, model and weight loader, in this process on a CPU."""

import tempfile

from vllm import platforms
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname

if platforms.current_platform.is_unspecified():  # before 0.35, only a build for CPUs runs on one
    platforms.current_platform.__class__ = resolve_obj_by_qualname("vllm.platforms.cpu.CpuPlatform")


def configure(flags):
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([str(word) for word in flags])
    return EngineArgs.from_cli_args(arguments).create_engine_config()


def build(flags):
    """Its config and its loaded model."""
    config = configure(flags)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        return config, get_model(vllm_config=config)
