"""A gated delta layer's convolution and recurrence, for training, prefill and decoding alike.

Every sum's order is written out and every multiply-add is asked for, so neither a tiling nor a layout that
Triton chooses can change a bit. Tensor cores are not used.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from megatron_nvfp4.numerics.kernels import UNIT_EPSILON
from megatron_nvfp4.numerics.kernels.gpu.hardware import await_inputs, starts_early
from megatron_nvfp4.numerics.kernels.gpu.memory import dense, optional_dense, whole_heads
from megatron_nvfp4.numerics.kernels.gpu.rowwise import load_wide, row_tiling, sigmoid_of
from megatron_nvfp4.numerics.kernels.gpu.sums import product_to_add, sum_by_neighbours

_EPSILON = tl.constexpr(UNIT_EPSILON)
_TOKENS, _CHANNELS = 8, 128
# So many programs share a sequence's tokens. More would mostly find nothing to do in its short neighbours.
_MOST_PARTS = 32
# Rows of a state that one warp carries. With so few, one sequence's heads fill a GPU.
_STATE_ROWS = 8


def convolve(
    x: Tensor, taps: Tensor, spans: Tensor, step: int, most_queries: int,
    windows: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    out, (channels, size) = _result(x, spans, step, most_queries), taps.shape
    tokens = max(_TOKENS, triton.next_power_of_2(size))
    parts = min(triton.cdiv(most_queries, tokens), _MOST_PARTS)
    _convolve[len(spans), triton.cdiv(channels, _CHANNELS), parts](
        x, dense(taps), out, dense(spans), windows, optional_dense(lines), step, x.stride(),
        None if windows is None else windows.stride(), channels, size, tokens, _CHANNELS,
        num_warps=4, enable_fp_fusion=False, launch_pdl=starts_early(x),
    )  # fmt: skip
    return out


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, write: Tensor, forget: Tensor, log_rate: Tensor, bias: Tensor,
    spans: Tensor, step: int, most_queries: int, matrices: Tensor | None, lines: Tensor | None,
) -> Tensor:  # fmt: skip
    query, key, value = map(whole_heads, (query, key, value))
    (rows, heads, value_width), (_, groups, key_width) = value.shape, key.shape
    out, (tile, columns) = _result(value, spans, step, most_queries), row_tiling(key_width, 1024)
    factors, shape = value.new_empty(rows, heads, 4, dtype=torch.float32), (heads, heads // groups, key_width)
    _delta_factors[(triton.cdiv(rows * heads, tile),)](
        query, key, write, forget, log_rate.contiguous(), bias.contiguous(), factors, rows,
        query.stride()[:2], key.stride()[:2], write.stride(), forget.stride(), *shape, key_width**-0.5,
        tile, columns, num_warps=4, enable_fp_fusion=False, launch_pdl=starts_early(out),
    )  # fmt: skip
    _delta_rule[(len(spans) * heads * triton.cdiv(value_width, _STATE_ROWS),)](
        query, key, value, factors, out, dense(spans), matrices, optional_dense(lines), step,
        query.stride()[:2], key.stride()[:2], value.stride()[:2],
        0 if matrices is None else matrices.stride(0), *shape, value_width, _STATE_ROWS, columns,
        num_warps=1, enable_fp_fusion=False, launch_pdl=starts_early(out),
    )  # fmt: skip
    return out


def _result(like: Tensor, spans: Tensor, step: int, most_queries: int) -> Tensor:
    """Rows of no sequence get zeros. A decoding step has none."""
    decodes = most_queries == 1 and len(spans) == len(like) and step == 1
    return (like.new_empty if decodes else like.new_zeros)(like.shape)


@triton.jit(do_not_specialize=["step"], do_not_specialize_on_alignment=["lines"])
def _convolve(
    x: tl.tensor, taps: tl.tensor, out: tl.tensor, spans: tl.tensor, windows: tl.tensor, lines: tl.tensor,
    step: tl.tensor, STRIDES: tl.constexpr, WINDOW_STRIDES: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is longer than a window. So only the first part reads the old window, and it writes the new."""
    await_inputs()
    sequence, part = tl.program_id(0), tl.program_id(2)
    first, count, continues = _span(spans, sequence)
    offset, channel = (
        tl.arange(0, TOKENS)[:, None],
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    real = channel < CHANNELS
    source, stride = x + first * STRIDES[0] + channel * STRIDES[1], step.to(tl.int64) * STRIDES[0]
    if windows is not None:
        own, copy, after = _lines(lines, sequence)
        continues &= own >= 0
        windows += channel * WINDOW_STRIDES[1]
        # As for `source`, the token before the first new one lies at -1.
        earlier = windows + own * WINDOW_STRIDES[0] + (TAPS - 1) * WINDOW_STRIDES[2]

    for start in range(part * TOKENS, count, tl.num_programs(2) * TOKENS):
        token, total = start + offset, tl.zeros((TOKENS, COLUMNS), tl.float32)
        inside = real & (token < count)
        for tap in tl.static_range(TAPS):
            at = token + (tap + 1 - TAPS)
            if windows is None:
                inputs = load_wide(source + at * stride, inside & (at >= 0))
            else:
                inputs = _new_or_kept(source, stride, earlier, WINDOW_STRIDES[2], continues, at, inside)
            total = tl.fma(inputs, load_wide(taps + channel * TAPS + tap, real), total)
        tl.store(out + (first + token * step) * CHANNELS + channel, total * sigmoid_of(total), inside)

    if windows is not None:  # noqa: SIM102, since this is decided while compiling
        if part == 0:
            kept, back = real & (offset < TAPS - 1), offset + (1 - TAPS)
            keeps = kept & (own >= 0) & (count > 0)
            copies = kept & (copy >= 0) & (after > 0) & (after <= count)
            last = _new_or_kept(source, stride, earlier, WINDOW_STRIDES[2], continues, count + back, keeps)
            marked = _new_or_kept(source, stride, earlier, WINDOW_STRIDES[2], continues, after + back, copies)
            tl.debug_barrier()  # all threads have now read the old window
            tl.store(windows + own * WINDOW_STRIDES[0] + offset * WINDOW_STRIDES[2], last, keeps)
            tl.store(windows + copy * WINDOW_STRIDES[0] + offset * WINDOW_STRIDES[2], marked, copies)


@triton.jit(
    do_not_specialize=["rows"], do_not_specialize_on_alignment=["write", "forget", "log_rate", "bias"]
)
def _delta_factors(
    query: tl.tensor, key: tl.tensor, write: tl.tensor, forget: tl.tensor, log_rate: tl.tensor,
    bias: tl.tensor, factors: tl.tensor, rows: tl.int64, QUERY: tl.constexpr, KEY: tl.constexpr,
    WRITE: tl.constexpr, FORGET: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    WIDTH: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """All that does not depend on the state: the scales of query and key, the decay, the write's strength.

    `QUERY` to `FORGET` hold the strides of tokens and heads.
    """
    await_inputs()
    line, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    row, head = line // HEADS, line % HEADS
    present = row < rows
    inside = present & (column[None, :] < WIDTH)
    q = load_wide(query + row * QUERY[0] + head // SHARING * QUERY[1] + column[None, :], inside)
    k = load_wide(key + row * KEY[0] + head // SHARING * KEY[1] + column[None, :], inside)
    x = load_wide(forget + row * FORGET[0] + head * FORGET[1], present) + load_wide(bias + head, present)
    softplus = tl.where(x > 20, x, libdevice.log1p(tl.exp(x)))
    strength = sigmoid_of(load_wide(write + row * WRITE[0] + head * WRITE[1], present))
    tl.store(factors + 4 * line, _inverse_length(q) * SCALE, present)
    tl.store(factors + 4 * line + 1, _inverse_length(k), present)
    tl.store(factors + 4 * line + 2, tl.exp(-tl.exp(load_wide(log_rate + head, present)) * softplus), present)
    tl.store(factors + 4 * line + 3, strength, present)


@triton.jit(do_not_specialize=["step"], do_not_specialize_on_alignment=["lines"])
def _delta_rule(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, factors: tl.tensor, out: tl.tensor, spans: tl.tensor,
    matrices: tl.tensor, lines: tl.tensor, step: tl.tensor, QUERY: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, LINE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Carries some rows of one head's state through one sequence. No row depends on another."""
    await_inputs()
    tiles: tl.constexpr = (VALUE_WIDTH + ROWS - 1) // ROWS
    sequence, head = tl.program_id(0) // (tiles * HEADS), tl.program_id(0) // tiles % HEADS
    row, count, continues = _span(spans, sequence)
    element, column = (
        tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, COLUMNS)[None, :],
    )
    has_value, has_key = element < VALUE_WIDTH, column < KEY_WIDTH
    query, key = query + head // SHARING * QUERY[1] + column, key + head // SHARING * KEY[1] + column
    value, factors = value + head * VALUE[1] + element, factors + 4 * head
    state = tl.zeros((ROWS, COLUMNS), tl.float32)
    if matrices is not None:
        own, copy, after = _lines(lines, sequence)
        matrices += (head * VALUE_WIDTH + element) * KEY_WIDTH + column
        state = tl.load(matrices + own * LINE, has_value & has_key & continues & (own >= 0), 0.0)

    coming = _token(query, key, value, factors, row, count > 0, has_key, has_value, QUERY, KEY, VALUE, HEADS)
    for token in range(count):
        q, k, v, query_scale, key_scale, decay, strength = coming
        # The next token's inputs arrive while this one is computed.
        coming = _token(
            query, key, value, factors, row + step, token + 1 < count, has_key, has_value,
            QUERY, KEY, VALUE, HEADS,
        )  # fmt: skip
        unit, state = k.to(tl.float32) * key_scale, state * decay
        change = (v.to(tl.float32) - _dots(state, unit)) * strength
        state = tl.fma(change, unit, state)
        result = _dots(state, q.to(tl.float32)) * query_scale
        tl.store(out + (row * HEADS + head) * VALUE_WIDTH + element, result, has_value)
        row += step
        if matrices is not None:  # noqa: SIM102, since this is decided while compiling
            if (token + 1 == after) & (copy >= 0):
                tl.store(matrices + copy * LINE, state, has_value & has_key)
    if matrices is not None:
        tl.store(matrices + own * LINE, state, has_value & has_key & (own >= 0) & (count > 0))


@triton.jit
def _span(spans: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first new token's row, the new tokens, and whether others came before them."""
    count = tl.load(spans + 4 * sequence + 1)
    return tl.load(spans + 4 * sequence).to(tl.int64), count, tl.load(spans + 4 * sequence + 3) > count


@triton.jit
def _lines(lines: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    lines += 3 * sequence
    return tl.load(lines).to(tl.int64), tl.load(lines + 1).to(tl.int64), tl.load(lines + 2)


@triton.jit
def _new_or_kept(
    source: tl.tensor, stride: tl.tensor, earlier: tl.tensor, WINDOW_STRIDE: tl.constexpr,
    continues: tl.tensor, token: tl.tensor, wanted: tl.tensor,
) -> tl.tensor:  # fmt: skip
    new = load_wide(source + token * stride, wanted & (token >= 0))
    return tl.where(
        token >= 0, new, load_wide(earlier + token * WINDOW_STRIDE, wanted & (token < 0) & continues)
    )


@triton.jit
def _token(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, factors: tl.tensor, row: tl.tensor,
    present: tl.tensor, has_key: tl.tensor, has_value: tl.tensor,
    QUERY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    factors += row * (4 * HEADS)
    return (
        tl.load(query + row * QUERY[0], present & has_key, 0.0),
        tl.load(key + row * KEY[0], present & has_key, 0.0),
        tl.load(value + row * VALUE[0], present & has_value, 0.0),
        tl.load(factors, present, 0.0),
        tl.load(factors + 1, present, 0.0),
        tl.load(factors + 2, present, 0.0),
        tl.load(factors + 3, present, 0.0),
    )


@triton.jit
def _dots(rows: tl.tensor, other: tl.tensor) -> tl.tensor:
    return sum_by_neighbours(product_to_add(rows, other))


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    length = tl.sqrt_rn(_dots(x, x) + _EPSILON)
    return tl.div_rn(tl.full(length.shape, 1.0, tl.float32), length)
