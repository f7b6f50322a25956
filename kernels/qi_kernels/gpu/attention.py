"""Flash attention. Query heads that share a key head are rows of one tile. Keys may be split over blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qi_kernels.gpu.dependent import await_inputs, prefetch, release_next
from qi_kernels.gpu.epilogue import zeros

NO_PEAK, LEAST_TOTAL = tl.constexpr(-1e30), tl.constexpr(1e-30)
"""What a softmax starts from. Both are finite and not zero, so that a split with no keys gives no NaN."""


@dataclass(frozen=True)
class Heads:
    count: int
    shared: int
    """Query heads for each key head."""
    dim: int
    block: int
    tail: int
    """A head is covered by two powers of two, so that 72 costs 64 + 16 and not 128."""
    query_stride: int
    key_stride: int
    log2_scale: float
    masked: bool
    """Some block of keys may hold one that a query must not see."""
    settled: bool
    """No running kernel writes the keys before `starts`."""
    parts: int
    """Of the queries' sums of squares."""
    epsilon: float


class Sight(NamedTuple):
    """The tensors that say which keys a query sees, and how much each counts."""

    starts: Tensor | None
    own_starts: Tensor | None
    """Where the queries stand, if attention is causal."""
    log_counts: Tensor | None = None
    squares: Tensor | None = None
    """If present, the queries still have to be divided by their root mean."""


class Reach(NamedTuple):
    """The numbers that go with them."""

    tokens: int
    offset: int
    lead: int
    own_offset: int


@triton.jit
def _load(pointers, live, START: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr):
    dims = START + tl.arange(0, SIZE)[None, :]
    return tl.load(pointers[:, None] + dims, live[:, None] & (dims < DIM), 0.0)


@triton.jit
def _store(pointers, live, tile, START: tl.constexpr, DIM: tl.constexpr):
    dims = START + tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointers[:, None] + dims, tile, live[:, None] & (dims < DIM))


@triton.jit
def hide(scores, first, columns, common, limits, H: tl.constexpr, T: tl.constexpr):
    """Along a row of blocks, most lie within the `common` keys that every query sees."""
    if H.masked:  # noqa: SIM102
        if T.stages == 1 or (first < 0) | (first + T.columns > common):
            # As unsigned numbers, places before the first key are beyond any limit.
            visible = (first + columns).to(tl.uint32) < limits.to(tl.uint32)[:, None]
            scores = tl.where(visible, scores, -float("inf"))
    return scores


@triton.jit
def softmax_step(scores, peak, total, H: tl.constexpr):
    """One more block's weights, the factor for what came before, and the new running peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * H.log2_scale)
    weights, decay = tl.exp2(scores * H.log2_scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _limit(token, start, own, reach):
    limit = start + reach.offset + tl.where(token < reach.lead, reach.lead - reach.tokens, 0)
    return limit if own is None else tl.maximum(limit, own + token + 1)


@triton.jit
def key_limits(request, token, sight, reach, H: tl.constexpr, T: tl.constexpr):
    """Where these end: earlier passes' keys, those that a block's first query sees, its last, and each."""
    start = 0 if sight.starts is None else tl.load(sight.starts + request)
    own = None if sight.own_starts is None else tl.load(sight.own_starts + request) + reach.own_offset
    first = tl.program_id(0) * T.rows
    last = tl.minimum((first + T.rows - 1) // H.shared, reach.tokens - 1)
    common, length = _limit(first // H.shared, start, own, reach), _limit(last, start, own, reach)
    return start, common, length, _limit(token, start, own, reach)


@triton.jit
def _load_squares(squares, rows, live, tokens, H: tl.constexpr):
    parts = tl.arange(0, triton.next_power_of_2(H.parts))[None, :]
    squares += parts * (tl.num_programs(2) // (H.count // H.shared) * tokens) + rows[:, None]
    return tl.load(squares, live[:, None] & (parts < H.parts), 0.0)


@triton.jit(do_not_specialize=[*Reach._fields, "span"])
def attention(
    q, k, v, out, key_batch_stride, sight, log_totals, tokens, offset, lead, own_offset, span,
    H: tl.constexpr, T: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    KEY_HEADS: tl.constexpr = H.count // H.shared
    split, request, key_head = tl.program_id(1), tl.program_id(2) // KEY_HEADS, tl.program_id(2) % KEY_HEADS
    rows = tl.program_id(0) * T.rows + tl.arange(0, T.rows)
    token, head = rows // H.shared, key_head * H.shared + rows % H.shared
    live = token < tokens
    _, common, length, limits = key_limits(
        request, token, sight, Reach(tokens, offset, lead, own_offset), H, T
    )
    first, end = split * span, tl.minimum(split * span + span, length)
    k += request * key_batch_stride + key_head * H.dim
    v += request * key_batch_stride + key_head * H.dim
    if DEPENDENT and (log_totals is not None or T.rows <= 32) and tl.program_id(0) == 0:
        for start in range(first, end, T.columns):
            lines = tl.minimum(start + tl.arange(0, T.columns), end - 1)[:, None] * H.key_stride
            lines += tl.arange(0, H.block // 16)[None, :] * 16
            prefetch(k + lines)
            prefetch(v + lines)
    await_inputs(DEPENDENT)

    q += (request * tokens + token) * H.query_stride + head * H.dim
    queries = _load(q, live, 0, H.block, H.dim)
    mixed = zeros(T.rows, H.block)
    if sight.squares is not None:
        squares = _load_squares(sight.squares, request * tokens + token, live, tokens, H)
    if H.tail:
        query_tails = _load(q, live, H.block, H.tail, H.dim)
        mixed_tails = zeros(T.rows, H.tail)
    peak, total = tl.full(rows.shape, NO_PEAK, tl.float32), tl.full(rows.shape, LEAST_TOTAL, tl.float32)
    for start in range(0, T.columns if T.stages == 1 else end - first, T.columns):
        at = first + start + tl.arange(0, T.columns)
        keys = _load(k + at * H.key_stride, at < end, 0, H.block, H.dim)
        values = _load(v + at * H.key_stride, at < end, 0, H.block, H.dim)
        if sight.log_counts is not None:
            log_counts = tl.load(sight.log_counts + request * length + at, at < end, 0.0)
        scores = tl.dot(queries, keys.T, input_precision="ieee")
        if H.tail:
            key_tails = _load(k + at * H.key_stride, at < end, H.block, H.tail, H.dim)
            value_tails = _load(v + at * H.key_stride, at < end, H.block, H.tail, H.dim)
            scores = tl.dot(query_tails, key_tails.T, scores, input_precision="ieee")
        if sight.squares is not None:
            scores *= tl.rsqrt(tl.sum(squares, 1) * (1 / (H.count * H.dim)) + H.epsilon)[:, None]
        if sight.log_counts is not None:
            scores += log_counts[None, :] * H.dim**0.5
        scores = hide(scores, first + start, tl.arange(0, T.columns)[None, :], common, limits, H, T)
        weights, decay, peak, total = softmax_step(scores, peak, total, H)
        weights = weights.to(values.dtype)
        mixed = tl.dot(weights, values, mixed * decay[:, None], input_precision="ieee")
        if H.tail:
            mixed_tails = tl.dot(weights, value_tails, mixed_tails * decay[:, None], input_precision="ieee")

    slots = ((request * tokens + token) * H.count + head) * tl.num_programs(1) + split
    _store(out + slots * H.dim, live, mixed * (1 / total)[:, None], 0, H.dim)
    if H.tail:
        _store(out + slots * H.dim, live, mixed_tails * (1 / total)[:, None], H.block, H.dim)
    if log_totals is not None:
        tl.store(log_totals + slots, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["rows"])
def join_splits(
    partials, log_totals, gates, out, rows,
    H: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, DEPENDENT: tl.constexpr
):  # fmt: skip
    """From [rows, splits, dim]. A thread loads all splits of its elements at once, and needs no other."""
    release_next(DEPENDENT)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    dims = tl.arange(0, 2 * H.block if H.tail else H.block)[None, :]
    partials += row * (SPLITS * H.dim) + dims
    log_totals += row * SPLITS
    await_inputs(DEPENDENT)
    opening = 1.0 if gates is None else tl.load(gates + row * H.dim + dims, dims < H.dim)
    logs, parts = (), ()
    for split in tl.static_range(SPLITS):
        logs += (tl.load(log_totals + split),)
        parts += (tl.load(partials + split * H.dim, dims < H.dim),)
    peak = logs[0]
    for split in tl.static_range(SPLITS):
        peak = tl.maximum(peak, logs[split])
    mixed, total = zeros(ROWS, dims.shape[1]), tl.zeros_like(peak)
    for split in tl.static_range(SPLITS):
        weight = tl.exp2(logs[split] - peak)
        mixed, total = mixed + weight * parts[split], total + weight
    tl.store(out + row * H.dim + dims, mixed * (1 / total) * opening, dims < H.dim)
