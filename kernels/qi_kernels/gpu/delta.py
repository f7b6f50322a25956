"""Gated DeltaNet in two kernels: all that a chunk can do alone, then a walk along the chunks."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qi_kernels import delta
from qi_kernels.gpu.dependent import await_inputs, release_next

EPSILON = tl.constexpr(delta.EPSILON)


@dataclass(frozen=True)
class DeltaSizes:
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    channels: int
    width: int
    """Of a row of the input."""
    chunk: int


class Chunks(NamedTuple):
    """Each is [batch, heads, chunks, ...]. With M the matrix at a chunk's start, its corrections are
    C = targets - keys @ M, its answers queries @ M + scores @ C, and M becomes kept * M + writers.T @ C."""

    queries: Tensor
    keys: Tensor
    writers: Tensor
    targets: Tensor
    scores: Tensor
    kept: Tensor


@triton.jit
def _tile(pointer, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + (index * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _convolved(x, recent, taps, token, live, start, DIM: tl.constexpr, S: tl.constexpr):
    channel = start + tl.arange(0, DIM)[None, :]
    TAPS: tl.constexpr = S.taps
    total = tl.zeros((token.shape[0], DIM), tl.float32)
    for tap in tl.static_range(TAPS):
        source = token + (tap + 1 - S.taps)
        inputs = tl.load(x + source * S.width + channel, live & (source >= 0), 0.0)
        if recent is not None:
            inputs += tl.load(recent + (token + tap) * S.channels + channel, live & (source < 0), 0.0)
        total += inputs * tl.load(taps + tap * S.channels + channel)
    return tl.fdiv(total, 1 + tl.exp(-total))


@triton.jit
def _unit(vectors):
    return vectors * tl.rsqrt(tl.sum(vectors * vectors, 1) + EPSILON)[:, None]


@triton.jit
def _inverse(lower, row, column):
    """Of the identity plus `lower`, by doubling the blocks on its diagonal.

    A power series would be shorter, but its terms overflow where many keys are alike.
    """
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, 6):
        if 2**level < lower.shape[0]:
            corners = tl.where(apart >> level == 1, -lower, 0.0).to(lower.dtype)
            inverse += _dot(_dot(inverse, corners).to(lower.dtype), inverse).to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def prepare(
    x, recent, lengths, taps, rates, biases, chunks, tokens, S: tl.constexpr, DEPENDENT: tl.constexpr
):
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    KEYS: tl.constexpr = S.key_dim
    VALUES: tl.constexpr = S.value_dim
    DTYPE: tl.constexpr = chunks.keys.dtype.element_ty
    head, chunk, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    index = (request * S.heads + head) * tl.num_programs(1) + chunk
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    x += request * tokens * S.width
    if recent is not None:
        recent += request * (S.taps - 1) * S.channels
    await_inputs(DEPENDENT)
    end, line = tokens if lengths is None else tl.load(lengths + request), chunk * CHUNK + tl.arange(0, CHUNK)
    numbers = x + line * S.width + (S.channels + S.heads * VALUES + head)
    strength = tl.where(line < end, tl.sigmoid(tl.load(numbers, line < end, 0.0).to(tl.float32)), 0.0)
    fade = tl.load(numbers + S.heads, line < end, 0.0) + tl.load(biases + head)
    softplus = tl.maximum(fade, 0.0) + tl.log(1 + tl.exp(-tl.abs(fade)))
    fade = tl.where(line < end, -tl.load(rates + head) * softplus, 0.0)
    faded, last = tl.cumsum(fade), tl.sum(fade)
    tl.store(chunks.kept + index, tl.exp(last))

    token, key_head = line[:, None], head // (S.heads // S.key_heads)
    k = _unit(_convolved(x, recent, taps, token, token < end, (S.key_heads + key_head) * KEYS, KEYS, S))
    tl.store(_tile(chunks.writers, index, CHUNK, KEYS), k * tl.exp(last - faded)[:, None])
    k = k.to(DTYPE)
    q = _unit(_convolved(x, recent, taps, token, token < end, key_head * KEYS, KEYS, S)) * KEYS**-0.5
    tl.store(_tile(chunks.queries, index, CHUNK, KEYS), q * tl.exp(faded)[:, None])
    kept = tl.where(row >= column, tl.exp(faded[:, None] - faded[None, :]), 0.0)
    tl.store(_tile(chunks.scores, index, CHUNK, CHUNK), _dot(q.to(DTYPE), k.T) * kept)

    overlaps = (_dot(k, k.T) * kept * strength[:, None]).to(DTYPE)
    solver = _inverse(overlaps, row, column) * strength[None, :]
    tl.store(_tile(chunks.keys, index, CHUNK, KEYS), _dot((solver * tl.exp(faded)[None, :]).to(DTYPE), k))
    v = _convolved(x, recent, taps, token, token < end, 2 * S.key_heads * KEYS + head * VALUES, VALUES, S)
    tl.store(_tile(chunks.targets, index, CHUNK, VALUES), _dot(solver.to(DTYPE), v.to(DTYPE)))


@triton.jit(do_not_specialize=["tokens"])
def walk(
    x, scale, chunks, matrices, out, tokens, RESUMES: tl.constexpr, S: tl.constexpr, DEPENDENT: tl.constexpr
):  # fmt: skip
    """All is transposed, so that what one product makes stays in registers for the next."""
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    KEYS: tl.constexpr = S.key_dim
    VALUES: tl.constexpr = S.value_dim
    DTYPE: tl.constexpr = chunks.keys.dtype.element_ty
    head, request, count = tl.program_id(0), tl.program_id(1), tl.cdiv(tokens, CHUNK)
    lane, dims = request * S.heads + head, tl.arange(0, VALUES)[None, :]
    await_inputs(DEPENDENT)
    matrix = (
        tl.load(_tile(matrices, lane, KEYS, VALUES)).T if RESUMES else tl.zeros((VALUES, KEYS), tl.float32)
    )
    for chunk in range(count):
        index, token = lane * count + chunk, chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
        rows, columns = request * tokens + token, head * VALUES + dims
        targets, kept = tl.load(_tile(chunks.targets, index, CHUNK, VALUES)), tl.load(chunks.kept + index)
        gates = tl.load(x + rows * S.width + S.channels + columns, token < tokens, 0.0)
        rounded = matrix.to(DTYPE)
        expected = _dot(rounded, tl.load(_tile(chunks.keys, index, CHUNK, KEYS)).T)
        answers = _dot(rounded, tl.load(_tile(chunks.queries, index, CHUNK, KEYS)).T)
        corrections = (targets.T - expected).to(DTYPE)
        answers = _dot(corrections, tl.load(_tile(chunks.scores, index, CHUNK, CHUNK)).T, answers).T
        matrix = _dot(corrections, tl.load(_tile(chunks.writers, index, CHUNK, KEYS)), matrix * kept)
        factors = tl.rsqrt(tl.sum(answers * answers, 1) * (1 / VALUES) + EPSILON)[:, None]
        gates = gates.to(tl.float32)
        gated = answers * factors * tl.load(scale + dims) * tl.fdiv(gates, 1 + tl.exp(-gates))
        tl.store(out + rows * (S.heads * VALUES) + columns, gated, token < tokens)
    if matrices is not None:
        tl.store(_tile(matrices, lane, KEYS, VALUES), matrix.T)
