"""Megatron's DDP and optimizer around a model, and one guarded update."""

import os
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from megatron_nvfp4.recipe.layer_selection import LayerSelection
from megatron_nvfp4.rl.learner.passes import MicroBatch, Passes, TokenLosses
from megatron_nvfp4.rl.setup.config import Optimizer
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.trainer.sites import layers_of

# Far above any trained weight. Larger ones can overflow a norm, which then gives finite zeros.
_LARGEST_WEIGHT = 1e9
_OFFLOADING = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 1.0,
    "use_precision_aware_optimizer": True,  # Megatron's offloading needs it. All state stays float32.
    "overlap_cpu_optimizer_d2h_h2d": False,
    # PyTorch rounds pinned memory up to a power of two, and keeps what Megatron pins before it shards.
    "pin_cpu_grads": False,
    "pin_cpu_params": False,
}


class Trainer:
    def __init__(self, chunks: list[Any], settings: Optimizer, vocab_size: int, temperature: float) -> None:
        self._settings = settings
        self.updates_begun = 0
        if settings.trainable_layers is not None:
            _freeze_all_but(chunks, settings.trainable_layers)
        config = chunks[0].config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=settings.is_distributed,
            overlap_grad_reduce=settings.overlap_communication,
            overlap_param_gather=settings.overlap_communication and settings.is_distributed,
        )
        self.chunks = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
        config.finalize_model_grads_func = finalize_model_grads
        if settings.overlap_communication:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        offloads = settings.offload and next(chunks[0].parameters()).is_cuda
        if offloads:  # torchrun leaves each rank one thread
            cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            torch.set_num_threads(max(cores, 1))
        optimizer = OptimizerConfig(
            optimizer=settings.name,
            lr=settings.lr,
            min_lr=0.0,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            sgd_momentum=0.0,
            weight_decay=settings.weight_decay,
            clip_grad=settings.clip_grad,
            bf16=True,
            params_dtype=torch.bfloat16,
            use_distributed_optimizer=settings.is_distributed,
            overlap_param_gather=ddp.overlap_param_gather,
            **(_OFFLOADING if offloads else {}),
        )
        self.optimizer = get_megatron_optimizer(optimizer, self.chunks)
        self.passes = Passes(self.chunks, vocab_size, temperature)

    @property
    def gradients(self) -> list[torch.Tensor]:
        """This rank's flat buffers."""
        return [
            buffer.grad_data
            for chunk in self.chunks
            for buffer in chunk.buffers + chunk.expert_parallel_buffers
        ]

    def backward(self, batches: list[MicroBatch], token_losses: TokenLosses) -> list[torch.Tensor]:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self.passes.forward_backward(batches, token_losses)

    def update(
        self, batches: list[MicroBatch], token_losses: TokenLosses, lr_factor: float = 1.0
    ) -> float | None:
        """Returns the gradient's norm; or None, with nothing changed, if a loss or gradient is not finite."""
        if not self._finite_everywhere(self.backward(batches, token_losses)):
            return None
        for group in self.optimizer.param_groups:
            group["lr"] = self._settings.lr * lr_factor
        self.updates_begun += 1
        _, grad_norm, _ = self.optimizer.step()
        return float(grad_norm)

    def is_sound(self, batches: list[MicroBatch], with_gradient: bool) -> bool:
        """Whether the weights are of a usable size, and give finite logprobs and, if asked, gradients."""
        if with_gradient and not self._finite_everywhere(
            self.backward(batches, lambda _, logprobs: logprobs)
        ):
            return False
        self.passes.record_logprobs([batches], "now")  # which also finishes gathering the parameters
        fine = [batch.per_token["now"].isfinite().all() for batch in batches if "now" in batch.per_token]
        for weight in (weight.data for chunk in self.chunks for weight in chunk.parameters()):
            fine.append(torch.linalg.vector_norm(weight, torch.inf) < _LARGEST_WEIGHT)
        faults = (~torch.stack(fine)).sum()
        dist.all_reduce(faults)
        return not faults.item()

    def _finite_everywhere(self, losses: list[torch.Tensor]) -> bool:
        # Without a loss scaler Megatron's optimizer checks nothing, and would write NaN into every weight.
        values = [*losses, *map(torch.linalg.vector_norm, self.gradients)]
        faults = sum((~value.isfinite() for value in values), torch.zeros((), device=current_device()))
        dist.all_reduce(faults)
        return not faults.item()


def _freeze_all_but(chunks: list[Any], selection: str) -> None:
    trainable = LayerSelection.parse(selection).decoder_layers(chunks[0].config.num_layers)
    layers = [layer for position, layer in layers_of(chunks) if position.index in trainable]
    kept = {parameter for layer in layers for parameter in layer.parameters() if parameter.requires_grad}
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.requires_grad_(parameter in kept)
