"""What happens to a tile of a matrix product: norm, bias, activation, gate, RoPE or residual.

Every product kernel ends here. Its loads stand apart, so that a kernel can issue them early:
`load_constants` at any time, `load_residual` and `load_squares` once its inputs are written.

Gluon states layouts and Triton infers them, so the caller passes two functions: `INDEX` makes indices along a
tile's axis, and `COALESCE` rearranges a tile for storing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON

EPSILON = tl.constexpr(NORM_EPSILON)
PAIR_RUN = tl.constexpr(8)
"""Paired outputs alternate in runs of 8, which puts both halves of a pair in one thread's registers."""


class Buffers(NamedTuple):
    out: Tensor
    bias: Tensor | None = None
    weight_scales: Tensor | None = None
    squares: Tensor | None = None
    """For inputs in 8 bits, their rows' scales stand here."""
    residual: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    out_values: Tensor | None = None
    out_squares: Tensor | None = None
    angles: Tensor | None = None
    starts: Tensor | None = None
    cache: Tensor | None = None
    picks: Tensor | None = None
    """If present, bias, gate and scale are tables, and this says which line each row takes."""
    head_scales: Tensor | None = None
    """Of the norm of queries and keys."""
    out_codes: Tensor | None = None
    out_scales: Tensor | None = None
    rotation: Tensor | None = None


class Counts(NamedTuple):
    """What varies without a new compilation."""

    rows: int
    tokens: int
    offset: int
    parts: int


@dataclass(frozen=True)
class Product:
    kind: str
    """plain, gated, rotary, residual, or partial: a slice of the depth, for a join to finish.

    Only a join finishes those that need whole rows: normed, centered and heads.
    """
    width: int
    depth: int
    max_parts: int = 0
    epsilon: float = 0
    """Of the inputs' norm."""
    out_epsilon: float = 0
    activation: str = "none"
    coded: bool = False
    """The inputs are in 8 bits."""
    head_dim: int = 0
    positions: int = 0
    cached: int = 0
    """How many of the outputs go to the cache: the keys, then as many values."""
    cache_stride: int = 0


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def plain_index(tile, SIZE: tl.constexpr, AXIS: tl.constexpr):
    return tl.expand_dims(tl.arange(0, SIZE), 1 - AXIS)


@triton.jit
def plain_coalesce(tile):
    return tile


@triton.jit
def _grid(tile, row, column, INDEX: tl.constexpr):
    return row + INDEX(tile, tile.shape[0], 0), column + INDEX(tile, tile.shape[1], 1)


@triton.jit
def _halves(tile):
    ROWS: tl.constexpr = tile.shape[0]
    HALF: tl.constexpr = tile.shape[1] // 2
    low, high = tl.split(tl.permute(tl.reshape(tile, (ROWS, HALF // PAIR_RUN, 2, PAIR_RUN)), (0, 1, 3, 2)))
    return tl.reshape(low, (ROWS, HALF)), tl.reshape(high, (ROWS, HALF))


@triton.jit
def _vector(pointer, absent, picks, rows, columns, counts, WIDTH: tl.constexpr):
    if pointer is None:
        vector = absent
    else:
        if picks is not None:
            pointer += tl.load(picks + rows, rows < counts.rows, 0) * WIDTH
        vector = tl.load(pointer + columns, columns < WIDTH, 0.0)
    return vector


@triton.jit
def _positions(buffers, counts, rows):
    start = tl.load(buffers.starts + rows // counts.tokens, rows < counts.rows, 0)
    return start + counts.offset + rows % counts.tokens


@triton.jit
def load_constants(tile, row, column, buffers, counts, P: tl.constexpr, INDEX: tl.constexpr):
    """All that no kernel of the same call writes."""
    rows, columns = _grid(tile, row, column, INDEX)
    weight_scales = _vector(buffers.weight_scales, 1.0, None, rows, columns, counts, P.width)
    bias = _vector(buffers.bias, 0.0, buffers.picks, rows, columns, counts, P.width)
    if P.kind == "rotary":
        HALF: tl.constexpr = P.head_dim // 2
        rows, pairs = _grid(_halves(tile)[0], row, column // 2, INDEX)
        angle = buffers.angles + _positions(buffers, counts, rows) * HALF + pairs % HALF
        turns = (rows < counts.rows) & (pairs < (P.width - P.cached // 2) // 2)
        first, second = tl.load(angle, turns, 1.0), tl.load(angle + P.positions * HALF, turns, 0.0)
    else:
        first = _vector(buffers.gate, 1.0, buffers.picks, rows, columns, counts, P.width)
        second = _vector(buffers.scale, 1.0, buffers.picks, rows, columns, counts, P.width)
    return weight_scales, bias, first, second


@triton.jit
def load_residual(tile, row, column, buffers, counts, P: tl.constexpr, INDEX: tl.constexpr):
    if buffers.residual is None:
        residual = 0.0
    else:
        rows, columns = _grid(tile, row, column, INDEX)
        inside = (rows < counts.rows) & (columns < P.width)
        residual = tl.load(buffers.residual + rows * P.width + columns, inside, 0.0)
    return residual


@triton.jit
def load_squares(tile, row, buffers, counts, P: tl.constexpr, INDEX: tl.constexpr):
    if buffers.squares is None:
        squares = 0.0
    else:
        rows, parts = row + INDEX(tile, tile.shape[0], 0), INDEX(tile, P.max_parts, 1)
        written = (rows < counts.rows) & (parts < counts.parts)
        squares = tl.load(buffers.squares + parts * counts.rows + rows, written, 0.0)
    return squares


@triton.jit
def row_factors(squares, P: tl.constexpr):
    total = tl.sum(squares, 1)
    return total if P.coded else tl.rsqrt(total * (1 / P.depth) + P.epsilon)


@triton.jit
def _times_sigmoid(x, half_of, DTYPE: tl.constexpr):
    """x * sigmoid(2 * half_of). The hardware's tanh is good to 11 bits, which only bf16 cannot tell."""
    if DTYPE.is_bf16():
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half_of], tl.float32, True, 1)
        product = 0.5 * x * tanh + 0.5 * x
    else:
        product = tl.fdiv(x, 1 + tl.exp(-2 * half_of))
    return product


@triton.jit
def _activation(x, P: tl.constexpr, DTYPE: tl.constexpr):
    if P.activation == "gelu":
        x = _times_sigmoid(x, x * (0.7978845608028654 + 0.035677408136300125 * (x * x)), DTYPE)
    elif P.activation == "exact_gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif P.activation == "silu":
        x = _times_sigmoid(x, 0.5 * x, DTYPE)
    elif P.activation == "relu":
        x = tl.where(x < 0, 0.0, x)  # A maximum would hide a NaN.
    elif P.activation == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def activate(tile, constants, P: tl.constexpr, DTYPE: tl.constexpr):
    """The part of the epilogue that needs no memory. A gated tile comes back half as wide."""
    if P.kind != "partial":
        tile = tile * constants[0] + constants[1]
    if P.kind == "gated":
        gate, up = _halves(tile)
        tile = _activation(gate, P, DTYPE) * up
    else:
        tile = _activation(tile, P, DTYPE)
    return tile


@triton.jit
def _store(out, tile, row, column, counts, WIDTH: tl.constexpr, INDEX: tl.constexpr, COALESCE: tl.constexpr):
    tile = COALESCE(tile.to(out.dtype.element_ty))
    rows, columns = _grid(tile, row, column, INDEX)
    tl.store(out + rows * WIDTH + columns, tile, (rows < counts.rows) & (columns < WIDTH))


@triton.jit
def _store_heads(
    half, SHIFT: tl.constexpr, row, pair, buffers, counts, P: tl.constexpr, INDEX: tl.constexpr
):  # fmt: skip
    HALF: tl.constexpr = P.head_dim // 2
    QUERIES: tl.constexpr = P.width - P.cached
    rows, pairs = _grid(half, row, pair, INDEX)
    columns = pairs + pairs // HALF * HALF + SHIFT
    live = rows < counts.rows
    if QUERIES:
        tl.store(buffers.out + rows * QUERIES + columns, half, live & (pairs < QUERIES // 2))
    if P.cached and pair + half.shape[1] > QUERIES // 2:
        slots = rows // counts.tokens * P.cache_stride + _positions(buffers, counts, rows) * P.cached
        cached = (pairs >= QUERIES // 2) & (pairs < P.width // 2)
        tl.store(buffers.cache + slots + (columns - QUERIES), half, live & cached)


@triton.jit
def finish(
    tile, row, column, split, constants, residual, buffers, counts,
    P: tl.constexpr, INDEX: tl.constexpr, COALESCE: tl.constexpr,
):  # fmt: skip
    _, _, first, second = constants
    tile = activate(tile, constants, P, buffers.out.dtype.element_ty)
    if P.kind == "gated":
        _store(buffers.out, tile, row, column // 2, counts, P.width // 2, INDEX, COALESCE)
    elif P.kind == "rotary":
        low, high = _halves(tile)
        if buffers.head_scales is not None and column < P.width - P.cached // 2:  # The tile is one head.
            factors = tl.rsqrt(tl.sum(tile * tile, 1) * (1 / P.head_dim) + P.out_epsilon)[:, None]
            scales = buffers.head_scales + column + INDEX(low, P.head_dim // 2, 1)
            low, high = low * factors * tl.load(scales), high * factors * tl.load(scales + P.head_dim // 2)
        _store_heads(low * first - high * second, 0, row, column // 2, buffers, counts, P, INDEX)
        _store_heads(
            high * first + low * second, P.head_dim // 2, row, column // 2, buffers, counts, P, INDEX
        )
    elif P.kind == "residual":
        tile = residual + tile * first
        _store(buffers.out_values, tile, row, column, counts, P.width, INDEX, plain_coalesce)
        _store(buffers.out, tile * second, row, column, counts, P.width, INDEX, plain_coalesce)
        rows = row + INDEX(tile, tile.shape[0], 0)
        part = buffers.out_squares + column // tile.shape[1] * counts.rows
        tl.store(part + rows, tl.expand_dims(tl.sum(tile * tile, 1), 1), rows < counts.rows)
    else:
        out = buffers.out + split * counts.rows * P.width
        _store(out, tile, row, column, counts, P.width, INDEX, COALESCE)
