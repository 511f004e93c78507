"""Gets a model's weights, packed as its plan says, into a checkpoint or into live rollout engines."""

from typing import TYPE_CHECKING

from megatron_nvfp4._lazy_names import lazy_names

__all__ = ["ExportWarning", "SGLangEngine", "SyncResult", "VLLMEngine", "WeightSync", "export_checkpoint"]

if TYPE_CHECKING:
    from megatron_nvfp4.sync.engines.sglang.engine import SGLangEngine
    from megatron_nvfp4.sync.engines.vllm import VLLMEngine
    from megatron_nvfp4.sync.export import ExportWarning, export_checkpoint
    from megatron_nvfp4.sync.weight_sync import SyncResult, WeightSync

# Imported on first use: the sync loads Megatron, which `export` and `probe` do without.
__getattr__ = lazy_names(
    __name__,
    {
        "SGLangEngine": "engines.sglang.engine",
        "VLLMEngine": "engines.vllm",
        "ExportWarning": "export",
        "export_checkpoint": "export",
        "SyncResult": "weight_sync",
        "WeightSync": "weight_sync",
    },
)
