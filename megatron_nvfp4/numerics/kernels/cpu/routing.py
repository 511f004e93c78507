"""Takes tokens to their experts and back."""

import torch
from torch import Tensor


def sort_by_expert(chosen: Tensor, probs: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    here = (chosen >= 0) & (chosen < experts)
    keys = torch.where(here, chosen, experts).flatten()
    order = keys.argsort(stable=True)
    rows = torch.where(here, order.argsort().view(chosen.shape), -1)
    counts = keys.bincount(minlength=experts + 1)
    return counts.int(), (order // chosen.shape[1]).int(), probs.flatten()[order], rows.int()


def add_rows(x: Tensor, rows: Tensor) -> Tensor:
    total = x.new_zeros(len(rows), x.shape[1], dtype=torch.float32)
    for row in rows.sort().values.unbind(1):
        total += torch.where(row[:, None] >= 0, x[row], 0)
    return total.to(x.dtype)
