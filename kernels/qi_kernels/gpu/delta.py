"""Gated DeltaNet. Only `walk` goes along the chunks, so the other three kernels do all that they can."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qi_kernels import delta
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import zeros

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
    """Each is [batch, heads or key heads, chunks, tokens of a chunk, ...]. Padding is zero."""

    queries: Tensor
    keys: Tensor
    targets: Tensor
    """The values, a name that Triton keeps for itself."""
    solvers: Tensor
    """From the tokens' errors under the matrix at the chunk's start, to their corrections of it."""
    scores: Tensor
    """From the corrections to what they add to the answers."""
    faded: Tensor
    """The logarithm of what is left of that matrix."""


@triton.jit
def _tile(pointer, index, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + (index * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _index(head, HEADS: tl.constexpr):
    return (tl.program_id(2) * HEADS + head) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _silu(x):
    return tl.fdiv(x, 1 + tl.exp(-x))


@triton.jit
def _convolved(x, recent, taps, token, live, start, DIM: tl.constexpr, S: tl.constexpr):
    TAPS: tl.constexpr = S.taps
    channel, total = start + tl.arange(0, DIM)[None, :], zeros(token.shape[0], DIM)
    for tap in tl.static_range(TAPS):
        source = token + (tap + 1 - TAPS)
        inputs = tl.load(x + source * S.width + channel, live & (source >= 0), 0.0)
        if recent is not None:
            inputs += tl.load(recent + (token + tap) * S.channels + channel, live & (source < 0), 0.0)
        total += inputs * tl.load(taps + tap * S.channels + channel)
    return _silu(total)


@triton.jit(do_not_specialize=["tokens"])
def convolve(x, recent, lengths, taps, chunks, tokens, S: tl.constexpr, DEPENDENT: tl.constexpr):
    """A chunk of one head's queries, keys or values."""
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    KEYS: tl.constexpr = S.key_dim
    VALUES: tl.constexpr = S.value_dim
    part, request = tl.program_id(0), tl.program_id(2)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[:, None]
    x += request * tokens * S.width
    if recent is not None:
        recent += request * (S.taps - 1) * S.channels
    await_inputs(DEPENDENT)
    live = token < (tokens if lengths is None else tl.load(lengths + request))
    if part < 2 * S.key_heads:
        vectors = _convolved(x, recent, taps, token, live, part * KEYS, KEYS, S)
        factors = tl.rsqrt(tl.sum(vectors * vectors, 1) + EPSILON) * tl.where(
            part < S.key_heads, KEYS**-0.5, 1.0
        )
        home = chunks.queries if part < S.key_heads else chunks.keys
        tl.store(
            _tile(home, _index(part % S.key_heads, S.key_heads), CHUNK, KEYS, KEYS),
            vectors * factors[:, None],
        )
    else:
        head = part - 2 * S.key_heads
        targets = _convolved(x, recent, taps, token, live, 2 * S.key_heads * KEYS + head * VALUES, VALUES, S)
        tl.store(_tile(chunks.targets, _index(head, S.heads), CHUNK, VALUES, VALUES), targets)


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
def solve(x, lengths, rates, biases, chunks, tokens, S: tl.constexpr, DEPENDENT: tl.constexpr):
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    KEYS: tl.constexpr = S.key_dim
    head, request, place = tl.program_id(0), tl.program_id(2), tl.arange(0, CHUNK)
    index, shared = _index(head, S.heads), _index(head // (S.heads // S.key_heads), S.key_heads)
    token, row, column = tl.program_id(1) * CHUNK + place, place[:, None], place[None, :]
    await_inputs(DEPENDENT)
    q = tl.load(_tile(chunks.queries, shared, CHUNK, KEYS, KEYS))
    k = tl.load(_tile(chunks.keys, shared, CHUNK, KEYS, KEYS))
    live = token < (tokens if lengths is None else tl.load(lengths + request))
    numbers = x + (request * tokens + token) * S.width + (S.channels + S.heads * S.value_dim + head)
    strength = tl.sigmoid(tl.load(numbers, live, 0.0).to(tl.float32))
    fade = tl.load(numbers + S.heads, live, 0.0) + tl.load(biases + head)
    softplus = tl.maximum(fade, 0.0) + tl.log(1 + tl.exp(-tl.abs(fade)))
    faded = tl.cumsum(tl.where(live, -tl.load(rates + head) * softplus, 0.0))
    tl.store(chunks.faded + index * CHUNK + place, faded)

    kept = tl.where(row >= column, tl.exp(faded[:, None] - faded[None, :]), 0.0)
    tl.store(_tile(chunks.scores, index, CHUNK, CHUNK, CHUNK), _dot(q, k.T) * kept)
    overlaps = (_dot(k, k.T) * kept * strength[:, None]).to(k.dtype)
    tl.store(
        _tile(chunks.solvers, index, CHUNK, CHUNK, CHUNK), _inverse(overlaps, row, column) * strength[None, :]
    )


@triton.jit(do_not_specialize=["count"])
def walk(
    chunks, matrices, answers, count,
    RESUMES: tl.constexpr, COLUMNS: tl.constexpr, S: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Some columns of a head's matrix. All is transposed, so a product stays in registers for the next."""
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    KEYS: tl.constexpr = S.key_dim
    VALUES: tl.constexpr = S.value_dim
    start, lane, place = tl.program_id(0) * COLUMNS, tl.program_id(1), tl.arange(0, CHUNK)[None, :]
    await_inputs(DEPENDENT)
    matrix = (
        tl.load(_tile(matrices + start, lane, KEYS, VALUES, COLUMNS)).T if RESUMES else zeros(COLUMNS, KEYS)
    )
    fades = chunks.faded + lane * count * CHUNK
    faded, last = tl.load(fades + place), tl.load(fades + CHUNK - 1)
    for chunk in range(count):
        index, shared = lane * count + chunk, lane // (S.heads // S.key_heads) * count + chunk
        following = fades + tl.minimum(chunk + 1, count - 1) * CHUNK
        next_faded, next_last = tl.load(following + place), tl.load(following + CHUNK - 1)
        k = tl.load(_tile(chunks.keys, shared, CHUNK, KEYS, KEYS))
        solver = tl.load(_tile(chunks.solvers, index, CHUNK, CHUNK, CHUNK)).T
        rounded, left = matrix.to(k.dtype), tl.exp(faded)
        corrections = _dot(tl.load(_tile(chunks.targets + start, index, CHUNK, VALUES, COLUMNS)).T, solver)
        corrections = _dot((_dot(rounded, k.T) * -left).to(k.dtype), solver, corrections)
        found = _dot(rounded, tl.load(_tile(chunks.queries, shared, CHUNK, KEYS, KEYS)).T) * left
        found = _dot(
            corrections.to(k.dtype), tl.load(_tile(chunks.scores, index, CHUNK, CHUNK, CHUNK)).T, found
        )
        matrix = _dot((corrections * tl.exp(last - faded)).to(k.dtype), k, matrix * tl.exp(last))
        tl.store(_tile(answers + start, index, CHUNK, VALUES, COLUMNS), found.to(k.dtype).T)
        faded, last = next_faded, next_last
    if matrices is not None:
        tl.store(_tile(matrices + start, lane, KEYS, VALUES, COLUMNS), matrix.T)


@triton.jit(do_not_specialize=["tokens"])
def gate(x, scale, answers, out, tokens, S: tl.constexpr, DEPENDENT: tl.constexpr):
    release_next(DEPENDENT)
    CHUNK: tl.constexpr = S.chunk
    VALUES: tl.constexpr = S.value_dim
    head, dims = tl.program_id(0), tl.arange(0, VALUES)[None, :]
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[:, None]
    rows, columns = tl.program_id(2) * tokens + token, head * VALUES + dims
    await_inputs(DEPENDENT)
    found = tl.load(_tile(answers, _index(head, S.heads), CHUNK, VALUES, VALUES)).to(tl.float32)
    gates = tl.load(x + rows * S.width + S.channels + columns, token < tokens, 0.0).to(tl.float32)
    normed = (
        found * tl.rsqrt(tl.sum(found * found, 1) * (1 / VALUES) + EPSILON)[:, None] * tl.load(scale + dims)
    )
    tl.store(out + rows * (S.heads * VALUES) + columns, normed * _silu(gates), token < tokens)
