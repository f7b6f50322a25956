"""The kernels that finish a product computed elsewhere, and those that need whole rows."""

import triton
import triton.language as tl

from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.eight_bit import store_coded
from qi_kernels.gpu.epilogue import (
    EPSILON,
    Counts,
    activate,
    finish,
    load_constants,
    load_residual,
    load_squares,
    plain_coalesce,
    plain_index,
    row_factors,
    zeros,
)


@triton.jit
def _summed(tile, partials, row, column, buffers, counts, P: tl.constexpr, SPLITS: tl.constexpr):
    """Sum [splits, rows, width] in a fixed order, so that equal inputs give equal bits."""
    squares = load_squares(tile, row, buffers, counts, P, plain_index)
    rows, columns = row + plain_index(tile, tile.shape[0], 0), column + plain_index(tile, tile.shape[1], 1)
    inside = (rows < counts.rows) & (columns < P.width)
    for split in tl.static_range(SPLITS):
        tile += tl.load(partials + (split * counts.rows + rows) * P.width + columns, inside, 0.0).to(
            tl.float32
        )
    if buffers.squares is not None:
        tile *= row_factors(squares, P)[:, None]
    return tile


@triton.jit
def _normed(tile, WIDTH: tl.constexpr, epsilon):
    return tile * tl.rsqrt(tl.sum(tile * tile) * (1 / WIDTH) + epsilon)


@triton.jit(do_not_specialize=Counts._fields)
def join(
    partials, buffers, rows, tokens, offset, parts,
    P: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    counts = Counts(rows, tokens, offset, parts)
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    tile = zeros(ROWS, COLUMNS)
    constants = load_constants(tile, row, column, buffers, counts, P, plain_index)
    await_inputs(DEPENDENT)
    residual = load_residual(tile, row, column, buffers, counts, P, plain_index)
    tile = _summed(tile, partials, row, column, buffers, counts, P, SPLITS)
    finish(tile, row, column, 0, constants, residual, buffers, counts, P, plain_index, plain_coalesce)


@triton.jit(do_not_specialize=Counts._fields)
def join_stream(
    partials, buffers, rows, tokens, offset, parts,
    P: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A row of a residual stream, with its norm complete."""
    release_next(DEPENDENT)
    counts, row, tile = Counts(rows, tokens, offset, parts), tl.program_id(0), zeros(1, COLUMNS)
    columns = plain_index(tile, COLUMNS, 1)
    constants = load_constants(tile, row, 0, buffers, counts, P, plain_index)
    _, _, gate, scale = constants
    await_inputs(DEPENDENT)
    residual = load_residual(tile, row, 0, buffers, counts, P, plain_index)
    tile = _summed(tile, partials, row, 0, buffers, counts, P, SPLITS)
    tile = residual + activate(tile, constants, P, tl.float32) * gate
    tl.store(buffers.out_values + row * P.width + columns, tile, columns < P.width)
    if P.kind == "centered":
        tile = tl.where(columns < P.width, tile - tl.sum(tile) * (1 / P.width), 0.0)
    scaled = (_normed(tile, P.width, P.out_epsilon) * scale).to(buffers.out.dtype.element_ty)
    tl.store(buffers.out + row * P.width + columns, scaled, columns < P.width)
    if buffers.out_codes is not None:
        store_coded(scaled, 1.0, row, buffers, P.width)


@triton.jit(do_not_specialize=Counts._fields)
def join_heads(
    partials, buffers, rows, tokens, offset, parts,
    P: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A token's queries, keys or values, as `Ops.normed_qkv` has them."""
    release_next(DEPENDENT)
    SIZE: tl.constexpr = P.cached // 2
    QUERIES: tl.constexpr = P.width - P.cached
    counts, row, tile = Counts(rows, tokens, offset, parts), tl.program_id(0), zeros(1, COLUMNS)
    column, columns, token = tl.program_id(1) * SIZE, plain_index(tile, COLUMNS, 1), row % tokens
    inside, is_normed = columns < SIZE, column <= QUERIES
    constants = load_constants(tile, row, column, buffers, counts, P, plain_index)
    scale = tl.load(buffers.head_scales + column + columns, inside & is_normed, 0.0)
    if buffers.angles is not None:
        angles = tl.load(buffers.angles + token * P.head_dim + columns % P.head_dim)
    await_inputs(DEPENDENT)
    tile = _summed(tile, partials, row, column, buffers, counts, P, SPLITS)
    tile = tl.where(inside, activate(tile, constants, P, tl.float32), 0.0)
    if is_normed:
        tile = _normed(tile, SIZE, EPSILON) * scale
        if buffers.angles is not None:
            real, imaginary = tl.split(tl.reshape(tile, (1, COLUMNS // 2, 2)))
            cos, sin = tl.split(tl.reshape(angles, (1, COLUMNS // 2, 2)))
            tile = tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos)
    if column < QUERIES:
        tl.store(buffers.out + row * SIZE + columns, tile, inside)
    else:
        slot = row // tokens * P.cache_stride + token * P.cached
        tl.store(buffers.cache + slot + (column - QUERIES) + columns, tile, inside)


@triton.jit(do_not_specialize=Counts._fields)
def encode(
    x, buffers, rows, tokens, offset, parts, P: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr
):  # fmt: skip
    """A row of a product's inputs, where the kernel that made them saw only a part of it."""
    release_next(DEPENDENT)
    row, columns = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    await_inputs(DEPENDENT)
    values, factor = tl.load(x + row * P.depth + columns, columns < P.depth, 0.0), 1.0
    if buffers.squares is not None:
        squares = load_squares(values, row, buffers, Counts(rows, tokens, offset, parts), P, plain_index)
        factor = tl.sum(row_factors(squares, P))
    store_coded(values, factor, row, buffers, P.depth)
