"""Grouped expert linears for Megatron's `TEGroupedMLP`, where TransformerEngine is absent."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import get_cuda_rng_tracker, get_expert_parallel_rng_tracker_name
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.trainer.quantize.triton_backend import GroupedProduct
from megatron_nvfp4.trainer.sites import weights_of


class GroupedLinear(GroupedProduct, nn.Module):
    """Has the parameters and checkpoint keys of TE's grouped linear, so checkpoints pass between them."""

    use_bias = te_return_bias = False

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        split_dim: int,
        config: Any,
        init_method: Callable[[Tensor], None],
        bias: bool,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        if bias:
            raise InputError(
                "Grouped experts with biases need TransformerEngine; install it, or disable biases."
            )
        self.num_gemms, self.config, self.split_dim = num_gemms, config, split_dim
        self.tp_group, self._groups = pg_collection.expt_tp, pg_collection
        shape = [output_size, input_size]
        shape[split_dim] //= self.tp_group.size()
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        for index in range(num_gemms):
            weight: Any = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
            if config.perform_initialization:
                with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                    init_method(weight)
            set_tensor_model_parallel_attributes(weight, True, split_dim, 1)
            # False sends the gradient to the experts' own data-parallel group.
            weight.allreduce = (
                config.expert_model_parallel_size == 1
                and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
            )
            self.register_parameter(f"weight{index}", weight)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """Block scales are computed afresh on each use, so there is nothing to restore."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> ShardedStateDict:
        metadata = metadata or {}
        experts = self._groups.ep
        state = {}
        for index, weight in enumerate(weights_of(self)):
            expert = experts.rank() * self.num_gemms + index
            key_prefix = prefix
            offsets = (*sharded_offsets, (len(sharded_offsets), expert, experts.size() * self.num_gemms))
            if metadata.get("singleton_local_shards"):
                key_prefix, offsets = f"{expert}.{prefix}", sharded_offsets
            one = make_sharded_tensors_for_checkpoint(
                {"weight": weight, "_extra_state": self.get_extra_state()},
                "",
                {"weight": self.split_dim},
                offsets,
                tp_group=self.tp_group,
                dp_cp_group=self._groups.expt_dp,
            )
            replace_prefix_for_sharding(one, "", key_prefix)
            state[f"{prefix}weight{index}"] = one["weight"]
            state[f"{prefix}_extra_state{index or ''}"] = one["_extra_state"]
        return state

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        for index in range(1, self.num_gemms):
            state_dict.pop(f"{prefix}_extra_state{index}", None)
        super()._load_from_state_dict(state_dict, prefix, *args)
