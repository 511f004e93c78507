"""The engine's side of transfer/digest_table.py."""

import logging
import os

import torch
from torch import Tensor

from megatron_nvfp4.models.shapes import EXPERT
from megatron_nvfp4.packing.modelopt import field_name, scale_groups, stored_fields
from megatron_nvfp4.serving.parameter_map import ParameterMap
from megatron_nvfp4.serving.served_model import ServedModel
from megatron_nvfp4.targets.settings import ROLLOUT_VARIABLE, is_switched_on
from megatron_nvfp4.transfer.digest_table import PLAN_KEY, digest_matrices, key_of, plan_digest, read_table

_logger = logging.getLogger(__name__)


class DigestCheck:
    def __init__(self, parameter_map: ParameterMap, served: ServedModel) -> None:
        self._parameter_map, self._served = parameter_map, served
        self._required = is_switched_on(ROLLOUT_VARIABLE, os.environ)
        self._has_proved = self._is_checkpoint = False
        self._sent: dict[int, int] = {}

    def add(self, table: Tensor) -> None:
        self._sent.update(read_table(table))

    def expect_checkpoint(self) -> None:
        """No trainer sends the next update, so it has no digests: miles evaluates from saved checkpoints."""
        self._is_checkpoint = True

    def clear(self) -> None:
        self._sent, self._is_checkpoint = {}, False

    def problems(self) -> list[str]:
        """Of an update that has arrived whole."""
        recipe = self._served.plan.recipe.name
        if not self._sent:
            missing = (
                f"it came without the trainer's digests, so '{recipe}' may not have reached the trainer. "
                f"Take both sides' settings from `megatron-nvfp4 emit --plugin`"
            )
            return [missing] * (self._required and not (self._has_proved or self._is_checkpoint))
        if self._sent.get(key_of(PLAN_KEY)) != plan_digest(self._served.plan, self._served.shapes):
            return [f"the trainer computes another recipe than '{recipe}'. Give both sides the same one"]
        held = self._digests()
        problems = [
            f"{name.replace(EXPERT, str(expert))} is not the trainer's, by its digest"
            for (name, expert), digest in held.items()
            if self._sent.get(key_of(name, expert)) != digest
        ]
        if not (problems or self._has_proved):
            self._has_proved = True
            # A warning, since frameworks hide anything less.
            _logger.warning(
                "megatron_nvfp4: %d matrices in '%s' have the trainer's digests.", len(held), recipe
            )
        return problems

    def _digests(self) -> dict[tuple[str, int], int]:
        """Of the quantized matrices of which this rank holds every row and column."""
        matrices, digests = [], [torch.zeros(0, dtype=torch.int64, device=self._parameter_map.device)]
        for group in scale_groups(self._served.plan, self._served.shapes):
            for name, shape in group.shapes.items():
                fields = [field_name(name, field) for field in stored_fields(shape, group.format)]
                slices = [held for field in fields for held in self._parameter_map.by_name[field]]
                wholes = [self._parameter_map.wholes[field].shape[1:] for field in fields]
                if [held.region.shape[1:] for held in slices] == wholes:
                    region = slices[0].region
                    matrices += [(name, expert) for expert in range(region.start[0], region.stop[0])]
                    digests.append(digest_matrices([held.read() for held in slices]))
        return dict(zip(matrices, torch.cat(digests).tolist(), strict=True))
