"""The norms and the rotary embedding, which treat every row alike."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense, whole_heads
from megatron_nvfp4.numerics.kernels.gpu.sums import sum_by_neighbours

_TILE = 2048


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    return _normalize(x, None, None, weight, eps, zero_centered)


def add_and_norm(
    x: Tensor, branch: Tensor, weight: Tensor, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _normalize(x, dense(branch), total, weight, eps, zero_centered)


def _normalize(
    x: Tensor, branch: Tensor | None, total: Tensor | None, weight: Tensor, eps: float, zero_centered: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    rows, columns = row_tiling(x.shape[1], _TILE)
    _rms_norm[(triton.cdiv(len(x), rows),)](
        dense(x), branch, dense(weight), total, out, len(x), eps, zero_centered, x.shape[1], rows, columns,
        enable_fp_fusion=False, launch_pdl=starts_early(x),
    )  # fmt: skip
    return out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    gate, (tokens, heads, width), out = whole_heads(gate), x.shape, x.new_empty(x.shape)
    rows, columns = row_tiling(width, _TILE)
    _gated_norm[(triton.cdiv(tokens * heads, rows),)](
        dense(x), gate, dense(weight), out, tokens * heads, eps, gate.stride()[:2], heads, width,
        rows, columns, enable_fp_fusion=False, launch_pdl=starts_early(x),
    )  # fmt: skip
    return out


def rotate(
    query: Tensor, key: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, eps: float,
    zero_centered: bool, table: Tensor, positions: Tensor, interleaved: bool, backwards: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    query, key, (tokens, _, width) = whole_heads(query), whole_heads(key), query.shape
    outs, (rows, columns) = (query.new_empty(query.shape), key.new_empty(key.shape)), row_tiling(width, 512)
    _rotate[(sum(triton.cdiv(tokens * x.shape[1], rows) for x in outs),)](
        query, key, optional_dense(query_gain), optional_dense(key_gain), *outs, table,
        positions.contiguous(), tokens, eps, -1.0 if backwards else 1.0,
        (query.shape[1], *query.stride()[:2]), (key.shape[1], *key.stride()[:2]), zero_centered, width,
        table.shape[1] // 2, interleaved, rows, columns,
        num_warps=2, enable_fp_fusion=False, launch_pdl=starts_early(query),
    )  # fmt: skip
    return outs


def row_tiling(width: int, elements: int) -> tuple[int, int]:
    """A program's rows and padded columns."""
    columns = 1 << (width - 1).bit_length()
    return max(elements // columns, 1), columns


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor, branch: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor, rows: tl.int64,
    eps: tl.tensor, CENTERED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    values, gain = load_wide(x + at, inside), _gain(weight + column, column < WIDTH, CENTERED)
    if branch is not None:
        values = _rounded(values + load_wide(branch + at, inside))
        tl.store(total + at, values, inside)
    tl.store(out + at, values * _inverse_size(values, eps, WIDTH) * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.int64, eps: tl.tensor,
    GATE_STRIDES: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < WIDTH), row * WIDTH + column
    values, gain = load_wide(x + at, inside), load_wide(weight + column, column < WIDTH)
    gates = load_wide(gate + row // HEADS * GATE_STRIDES[0] + row % HEADS * GATE_STRIDES[1] + column, inside)
    tl.store(
        out + at, values * _inverse_size(values, eps, WIDTH) * gain * (gates * sigmoid_of(gates)), inside
    )


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions"])
def _rotate(
    query: tl.tensor, key: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor, query_out: tl.tensor,
    key_out: tl.tensor, table: tl.tensor, positions: tl.tensor, tokens: tl.int64, eps: tl.tensor,
    sign: tl.tensor, QUERY: tl.constexpr, KEY: tl.constexpr, CENTERED: tl.constexpr, WIDTH: tl.constexpr,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`QUERY` and `KEY` hold the number of heads, and the strides of tokens and heads."""
    await_inputs()
    tile, query_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens * QUERY[0], ROWS)
    if tile < query_tiles:
        _rotate_rows(
            query, query_gain, query_out, table, positions, tile, tokens, eps, sign,
            QUERY[0], QUERY[1], QUERY[2], CENTERED, WIDTH, HALF, INTERLEAVED, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _rotate_rows(
            key, key_gain, key_out, table, positions, tile - query_tiles, tokens, eps, sign,
            KEY[0], KEY[1], KEY[2], CENTERED, WIDTH, HALF, INTERLEAVED, ROWS, COLUMNS,
        )  # fmt: skip


@triton.jit
def _rotate_rows(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, table: tl.tensor, positions: tl.tensor, tile: tl.tensor,
    tokens: tl.tensor, eps: tl.tensor, sign: tl.tensor, HEADS: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, CENTERED: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tile * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    present = row < tokens * HEADS
    inside, turns = present & (column < WIDTH), present & (column < 2 * HALF)
    if INTERLEAVED:
        first, pair, partner = column % 2 == 0, column // 2, column ^ 1
    else:
        first, pair, partner = column < HALF, column % HALF, (column + HALF) % (2 * HALF)
    line = x + row // HEADS * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE
    own, other = load_wide(line + column, inside), load_wide(line + partner, turns)
    angle = table + tl.load(positions + row // HEADS, present, 0) * (2 * HALF) + pair
    cos, sin = load_wide(angle, turns), load_wide(angle + HALF, turns) * tl.where(first, -sign, sign)
    if gain is not None:
        inverse = _inverse_size(own, eps, WIDTH)
        own = _rounded(own * inverse * _gain(gain + column, column < WIDTH, CENTERED))
        other = _rounded(other * inverse * _gain(gain + partner, column < 2 * HALF, CENTERED))
    turned = tl.where(turns, _rounded(own * cos) + _rounded(other * sin), own)
    tl.store(out + row * WIDTH + column, turned, inside)


@triton.jit
def _inverse_size(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    size = tl.sqrt_rn(sum_by_neighbours(values * values) * (1 / WIDTH) + eps)
    return tl.div_rn(tl.full(size.shape, 1.0, tl.float32), size)


@triton.jit
def _gain(pointers: tl.tensor, inside: tl.tensor, CENTERED: tl.constexpr) -> tl.tensor:
    stored = load_wide(pointers, inside)
    return stored + 1 if CENTERED else stored


@triton.jit
def sigmoid_of(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), 1 + tl.exp(-x))


@triton.jit
def load_wide(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)
