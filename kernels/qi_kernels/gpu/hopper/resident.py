"""The product for few rows, where a block's share of the weights can be on chip before its inputs exist.

The weights come in pieces, only `T.flight` at a time. Asked for all at once, they would fill the memory
system's queues, and the small loads of the kernels still running would wait behind them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.eight_bit import widen
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles
from qi_kernels.gpu.hopper.tiles import LINE


@gluon.jit
def _fetch_weights(w, weights, pieces_full, column, start):
    PIECES: gl.constexpr = weights.shape[0] * weights.shape[2] // LINE
    FLIGHT: gl.constexpr = pieces_full.shape[0]
    pieces = weights._reinterpret(w.dtype, [PIECES, weights.shape[1], LINE], w.layout)
    for piece in range(PIECES):
        full = pieces_full.index(piece % FLIGHT)
        mbarrier.wait(full, (piece // FLIGHT + 1) % 2)
        gl.thread_barrier()
        tiles.fetch(w, (column, start + piece * LINE), pieces.index(piece), full)


@gluon.jit
def _widen_weights(w, weights, column, start, P: gl.constexpr, T: gl.constexpr):
    """Those in 8 bits come by way of the registers, and in the same bytes at a time."""
    STEPS: gl.constexpr = weights.shape[0]
    AHEAD: gl.constexpr = max(1, T.flight * 2 * LINE // T.depth)
    LAYOUT: gl.constexpr = tiles.row_major(T.depth, 16, gl.num_warps())
    columns = column + gl.arange(0, T.columns, gl.SliceLayout(1, LAYOUT))[:, None]
    depths = start + gl.arange(0, T.depth, gl.SliceLayout(0, LAYOUT))[None, :]
    w += gl.minimum(columns, P.width - 1) * P.depth + depths
    loaded = ()
    for step in gl.static_range(STEPS + AHEAD):
        if step >= AHEAD:
            weights.index(step - AHEAD).store(widen(loaded[step - AHEAD], weights.dtype))
        if step < STEPS:
            loaded += (
                gl.load(w + step * T.depth, depths + step * T.depth < P.depth, 0.0, cache_modifier=".cg"),
            )
    hopper.fence_async_shared()
    gl.thread_barrier()


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    release_next(T.early)
    STEPS: gl.constexpr = tiles.steps(P, T)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    PIECES: gl.constexpr = STEPS * T.depth // LINE
    FLIGHT: gl.constexpr = min(T.flight, PIECES)
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns, gl.program_id(2)
    start = split * STEPS * T.depth
    weights, pieces_full = tiles.ring(x, STEPS, T.columns, T.depth), tiles.barriers(FLIGHT)
    inputs, inputs_full = tiles.ring(x, SLOTS, T.rows, T.depth), tiles.barriers(SLOTS)
    hopper.fence_async_shared()
    WIDENS: gl.constexpr = w.dtype != x.dtype
    if WIDENS:
        _widen_weights(w, weights, column, start, P, T)
    else:
        _fetch_weights(w, weights, pieces_full, column, start)
    product = tiles.accumulator(T.columns, T.rows)
    constants = tiles.load_constants(product, row, column, buffers, counts, P)

    await_inputs(True)
    release_next(not T.early)
    for step in gl.static_range(SLOTS):
        tiles.fetch(x, (row, start + step * T.depth), inputs.index(step), inputs_full.index(step))
    residual = tiles.load_residual(product, row, column, buffers, counts, P)
    squares = tiles.load_squares(product, row, buffers, counts, P)
    for last in gl.static_range(PIECES if WIDENS else PIECES - FLIGHT, PIECES):
        mbarrier.wait(pieces_full.index(last % FLIGHT), last // FLIGHT % 2)
    for step in gl.static_range(STEPS):
        mbarrier.wait(inputs_full.index(step % SLOTS), step // SLOTS % 2)
        block = inputs.index(step % SLOTS).permute((1, 0))
        product = hopper.warpgroup_mma(weights.index(step), block, product, is_async=True)
        if step + SLOTS < STEPS:
            product = hopper.warpgroup_mma_wait(0, (product,))
            gl.thread_barrier()
            following = (row, start + (step + SLOTS) * T.depth)
            tiles.fetch(x, following, inputs.index(step % SLOTS), inputs_full.index(step % SLOTS))
    factors = tiles.norm_factors(tiles.accumulator(T.columns, T.rows), squares, buffers, P)
    product = hopper.warpgroup_mma_wait(0, (product,))
    # Only from here on may the epilogue's scratch space be laid over the operands.
    gl.thread_barrier()
    weights._keep_alive()
    inputs._keep_alive()
    tile = tiles.arrange(product, P) * factors
    epilogue.finish(
        tile, row, column, split, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
    )
    pieces_full._keep_alive()
    inputs_full._keep_alive()
