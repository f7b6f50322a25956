"""The portable matrix product."""

import triton
import triton.language as tl

from qi_kernels.gpu.dependent import await_inputs, prefetch, release_next
from qi_kernels.gpu.eight_bit import widen
from qi_kernels.gpu.epilogue import (
    Counts,
    finish,
    load_constants,
    load_residual,
    load_squares,
    plain_coalesce,
    plain_index,
    row_factors,
)

BAND_ROWS = tl.constexpr(2048)


@triton.jit
def find_band(tile, rows, HEIGHT: tl.constexpr, ACROSS: tl.constexpr):
    """Tiles go down a band of rows and then across it, so that the L2 cache holds the band's inputs.

    Returns the band's first row, its height in tiles, and the tile's number within it.
    """
    TALL: tl.constexpr = BAND_ROWS // HEIGHT
    first = tile // (TALL * ACROSS) * (TALL * HEIGHT)
    return first, tl.minimum(tl.cdiv(rows - first, HEIGHT), TALL), tile % (TALL * ACROSS)


@triton.jit
def _tile(
    x, w, place, buffers, counts, SHORT: tl.constexpr, STEPS: tl.constexpr, P: tl.constexpr, T: tl.constexpr
):
    row, column, split = place
    ROWS: tl.constexpr = T.short if SHORT else T.rows
    RAGGED: tl.constexpr = STEPS * T.depth * T.splits > P.depth
    SUMS: tl.constexpr = tl.int32 if x.dtype.element_ty.is_int8() else tl.float32
    # With few rows, the weights make the better long side of the tensor cores' tile. Narrow ones do not:
    # Triton would read them two at a time.
    WEIGHTS_FIRST: tl.constexpr = ROWS < 64 and T.columns >= 64 and w.dtype == x.dtype
    rows = row + tl.arange(0, ROWS)[:, None]
    x += rows * P.depth
    COLUMNS: tl.constexpr = T.columns
    tile = tl.zeros((COLUMNS, ROWS) if WEIGHTS_FIRST else (ROWS, COLUMNS), SUMS)
    for step in range(STEPS):
        depths = (split * STEPS + step) * T.depth + tl.arange(0, T.depth)[None, :]
        if RAGGED:
            inputs = tl.load(x + depths, (rows < counts.rows) & (depths < P.depth), 0.0)
            weights = tl.load(w + depths, depths < P.depth, 0.0)
        else:
            inputs, weights = tl.load(x + depths, rows < counts.rows, 0.0), tl.load(w + depths)
        weights = widen(weights, inputs.dtype)
        if WEIGHTS_FIRST:
            tile = tl.dot(weights, inputs.T, tile, input_precision="ieee", out_dtype=SUMS)
        else:
            tile = tl.dot(inputs, weights.T, tile, input_precision="ieee", out_dtype=SUMS)
    tile = (tile.T if WEIGHTS_FIRST else tile).to(tl.float32)
    # The repeats must not count in the sums of squares.
    if P.kind == "residual" and P.width % T.columns != 0:
        tile *= (column + plain_index(tile, T.columns, 1) < P.width).to(tl.float32)
    constants = load_constants(tile, row, column, buffers, counts, P, plain_index)
    residual = load_residual(tile, row, column, buffers, counts, P, plain_index)
    if buffers.squares is not None:
        tile *= row_factors(load_squares(tile, row, buffers, counts, P, plain_index), P)[:, None]
    finish(tile, row, column, split, constants, residual, buffers, counts, P, plain_index, plain_coalesce)


@triton.jit(do_not_specialize=Counts._fields)
def matmul(
    x, w, buffers, rows, tokens, offset, parts, P: tl.constexpr, T: tl.constexpr, DEPENDENT: tl.constexpr
):  # fmt: skip
    release_next(DEPENDENT)
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = tl.program_id(0) * T.rows, tl.program_id(1) * T.columns, tl.program_id(2)
    if T.rows > 64:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        first, tall, tile = find_band(tile, rows, T.rows, (P.width + T.columns - 1) // T.columns)
        row, column = first + tile % tall * T.rows, tile // tall * T.columns
    STEPS: tl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    # Columns past the edge repeat the last one, and are never stored.
    w += tl.minimum(column + tl.arange(0, T.columns)[:, None], P.width - 1) * P.depth
    if DEPENDENT and T.rows <= 64:
        LINE: tl.constexpr = 512 // w.dtype.element_ty.primitive_bitwidth
        for start in range(split * STEPS * T.depth, (split + 1) * STEPS * T.depth, 8 * LINE):
            prefetch(w + tl.minimum(start + tl.arange(0, 8)[None, :] * LINE, P.depth - 1))
    await_inputs(DEPENDENT)
    if T.short and rows - row <= T.short:
        _tile(x, w, (row, column, split), buffers, counts, True, STEPS, P, T)
    else:
        _tile(x, w, (row, column, split), buffers, counts, False, STEPS, P, T)
