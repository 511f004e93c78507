"""Gets a model's weights, packed as its plan says, into a checkpoint or into live rollout engines."""

import lazy_loader

# Imported on first use: the sync loads Megatron, which `export` does without.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "megatron_nvfp4",
    submod_attrs={
        "checkpoints.export": ["ExportWarning", "export_checkpoint"],
        "engines.sglang.engine": ["SGLangEngine"],
        "engines.vllm.engine": ["VLLMEngine"],
        "sync.weight_sync": ["SyncResult", "WeightSync"],
    },
)
