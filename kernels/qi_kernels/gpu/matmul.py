"""The portable matrix product, and the kernel that finishes a product computed elsewhere."""

import triton
import triton.language as tl

from qi_kernels.gpu.dependent import await_inputs, prefetch, release_next
from qi_kernels.gpu.epilogue import (
    Counts,
    finish,
    inverse_rms,
    load_constants,
    load_residual,
    load_squares,
    plain_coalesce,
    plain_index,
    zeros,
)


@triton.jit(do_not_specialize=Counts._fields)
def matmul(
    x, w, buffers, rows, tokens, offset, parts, P: tl.constexpr, T: tl.constexpr, DEPENDENT: tl.constexpr
):  # fmt: skip
    release_next(DEPENDENT)
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = tl.program_id(0) * T.rows, tl.program_id(1) * T.columns, tl.program_id(2)
    STEPS: tl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    RAGGED: tl.constexpr = STEPS * T.depth * T.splits > P.depth
    start = split * STEPS * T.depth
    # Rows and columns past the edge repeat the last one, and are never stored.
    x += tl.minimum(row + tl.arange(0, T.rows), rows - 1)[:, None] * P.depth
    columns = column + tl.arange(0, T.columns)[:, None]
    w += tl.minimum(columns, P.width - 1) * P.depth
    if DEPENDENT and T.rows <= 64:
        for line in range(0, STEPS * T.depth, 256):
            prefetch(w + tl.minimum(start + line + tl.arange(0, 8)[None, :] * 32, P.depth - 1))
    await_inputs(DEPENDENT)

    # With few rows, the weights make the better long side of the tensor cores' tile.
    WEIGHTS_FIRST: tl.constexpr = T.rows < 64 and T.columns >= 64
    tile = zeros(T.columns, T.rows) if WEIGHTS_FIRST else zeros(T.rows, T.columns)
    for step in range(STEPS):
        depths = start + step * T.depth + tl.arange(0, T.depth)[None, :]
        if RAGGED:
            inputs, weights = (
                tl.load(x + depths, depths < P.depth, 0.0),
                tl.load(w + depths, depths < P.depth, 0.0),
            )
        else:
            inputs, weights = tl.load(x + depths), tl.load(w + depths)
        if WEIGHTS_FIRST:
            tile = tl.dot(weights, inputs.T, tile, input_precision="ieee")
        else:
            tile = tl.dot(inputs, weights.T, tile, input_precision="ieee")
    if WEIGHTS_FIRST:
        tile = tile.T
    if (
        P.kind == "residual" and P.width % T.columns != 0
    ):  # The repeats must not count in the sums of squares.
        tile *= (column + plain_index(tile, T.columns, 1) < P.width).to(tl.float32)
    constants = load_constants(tile, row, column, buffers, counts, P, plain_index)
    residual = load_residual(tile, row, column, buffers, counts, P, plain_index)
    if buffers.squares is not None:
        tile *= inverse_rms(load_squares(tile, row, buffers, counts, P, plain_index), P)[:, None]
    finish(tile, row, column, split, constants, residual, buffers, counts, P, plain_index, plain_coalesce)


@triton.jit(do_not_specialize=Counts._fields)
def join(
    partials, buffers, rows, tokens, offset, parts,
    P: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Sum [splits, rows, width] in a fixed order, so that equal inputs give equal bits."""
    release_next(DEPENDENT)
    counts = Counts(rows, tokens, offset, parts)
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    tile = zeros(ROWS, COLUMNS)
    constants = load_constants(tile, row, column, buffers, counts, P, plain_index)
    await_inputs(DEPENDENT)
    residual = load_residual(tile, row, column, buffers, counts, P, plain_index)
    squares = load_squares(tile, row, buffers, counts, P, plain_index)
    at_rows, at_columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    inside = (at_rows < rows) & (at_columns < P.width)
    for split in tl.static_range(SPLITS):
        tile += tl.load(partials + (split * rows + at_rows) * P.width + at_columns, inside, 0.0).to(
            tl.float32
        )
    if buffers.squares is not None:
        tile *= inverse_rms(squares, P)[:, None]
    finish(tile, row, column, 0, constants, residual, buffers, counts, P, plain_index, plain_coalesce)
