"""Chooses and weighs each token's experts, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense
from megatron_nvfp4.numerics.kernels.gpu.minifloat import bits_of
from megatron_nvfp4.numerics.kernels.gpu.rowwise import row_tiling, sigmoid_of
from megatron_nvfp4.numerics.kernels.gpu.sums import sum_by_neighbours

_TILE = 128


def route(
    logits: Tensor, bias: Tensor | None, given: Tensor | None, top: int, sigmoid: bool, normalizes: bool,
    scale: float, groups: int, top_groups: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tokens, experts = logits.shape
    chosen, probs = logits.new_empty(tokens, top, dtype=torch.int64), logits.new_empty(tokens, top)
    rows, columns = row_tiling(experts, _TILE)
    _route[(triton.cdiv(tokens, rows),)](
        dense(logits), optional_dense(bias), optional_dense(given), chosen, probs, tokens, scale,
        experts, top, sigmoid, normalizes, groups, top_groups, rows, columns,
        num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(logits),
    )  # fmt: skip
    return chosen, probs


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor, bias: tl.tensor, given: tl.tensor, chosen: tl.tensor, probs: tl.tensor,
    rows: tl.int64, scale: tl.tensor, EXPERTS: tl.constexpr, TOP: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, triton.next_power_of_2(TOP))[None, :]
    real = (expert < EXPERTS).broadcast_to(ROWS, COLUMNS)
    values = tl.load(logits + row * EXPERTS + expert, (row < rows) & real, 0.0)
    merits = sigmoid_of(values) if SIGMOID else values
    if bias is not None:
        merits += tl.load(bias + expert, expert < EXPERTS, 0.0)
    rank = tl.where(real, _rank(merits), 0)
    if GROUPS > 1 and given is None:
        rank = _within_best_groups(rank, merits, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, SIGMOID)
    picked, taken = tl.zeros((ROWS, choice.shape[1]), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int1)
    for index in tl.static_range(TOP):
        if given is None:
            best = _best(tl.where(taken, 0, rank), expert)
        else:
            best = tl.load(given + row * TOP + index, row < rows, 0).to(tl.int32)
        picked, taken = tl.where(choice == index, best, picked), taken | (expert == best)

    inside = (row < rows) & (choice < TOP)
    own = tl.load(logits + row * EXPERTS + picked, inside, 0.0)
    if SIGMOID:
        weights = sigmoid_of(own)
        if NORMALIZES:
            total = sum_by_neighbours(tl.where(taken, sigmoid_of(values), 0.0)) + 1e-20
            weights = tl.div_rn(weights, total.broadcast_to(own.shape))
    else:
        values = tl.where(taken if NORMALIZES else real, values, float("-inf"))
        peak = tl.max(values, 1, keep_dims=True)
        total = sum_by_neighbours(tl.exp(values - peak))
        weights = tl.div_rn(tl.exp(own - peak), total.broadcast_to(own.shape))
    tl.store(chosen + row * TOP + choice, picked, inside)
    tl.store(probs + row * TOP + choice, weights * scale, inside)


@triton.jit
def _within_best_groups(
    rank: tl.tensor, merits: tl.tensor, expert: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BY_TWO: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    group, group_rank = expert // SIZE, tl.zeros_like(rank)
    for index in tl.static_range(GROUPS):
        members = tl.where(group == index, rank, 0)
        best = expert == _best(members, expert)
        if BY_TWO and SIZE > 1:
            best |= expert == _best(tl.where(best, 0, members), expert)
        # At most two terms are not 0, so their order cannot matter.
        score = tl.sum(tl.where(best, merits, 0.0), 1, keep_dims=True)
        group_rank = tl.where(group == index, _rank(score), group_rank)
    allowed = tl.zeros(rank.shape, tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        allowed |= group == _best(tl.where(allowed, 0, group_rank), expert) // SIZE
    return tl.where(allowed, rank, tl.minimum(rank, 1))


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """Integers above 1 in the order of `x`, with NaN first."""
    return tl.where(x < 0, bits_of(x) ^ 0xFFFFFFFF, bits_of(x) | 0x80000000)


@triton.jit
def _best(rank: tl.tensor, expert: tl.tensor) -> tl.tensor:
    leads = rank == tl.max(rank, 1, keep_dims=True)
    return tl.min(tl.where(leads, expert, expert.shape[1]), 1, keep_dims=True)
