"""The product for few rows, where a block's share of the weights can be on chip before its inputs exist.

One warp fetches the weights in pieces, only `T.flight` at a time. Asked for all at once, they would fill the
memory system's queues, and the small loads of the kernels still running would wait behind them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles
from qi_kernels.gpu.hopper.tiles import LINE


@gluon.jit
def _load(w, weights, full, column, start, T: gl.constexpr):
    pieces = weights._reinterpret(w.dtype, [full.shape[0], weights.shape[1], LINE], w.layout)
    for piece in range(full.shape[0]):
        mbarrier.wait(full.index(max(piece - T.flight, 0)), 0, piece >= T.flight)
        tiles.fetch(w, (column, start + piece * LINE), pieces.index(piece), full.index(piece))


@gluon.jit
def _multiply(x, rings, row, column, start, buffers, counts, P: gl.constexpr, T: gl.constexpr):
    weights, weights_full, inputs, inputs_full = rings
    STEPS: gl.constexpr = weights.shape[0]
    SLOTS: gl.constexpr = inputs.shape[0]
    PIECES: gl.constexpr = T.depth // LINE
    product = tiles.accumulator(T.columns, T.rows)
    constants = tiles.load_constants(product, row, column, buffers, counts, P)

    await_inputs(True)
    release_next(not T.early)
    for step in gl.static_range(SLOTS):
        tiles.fetch(x, (row, start + step * T.depth), inputs.index(step), inputs_full.index(step))
    residual = tiles.load_residual(product, row, column, buffers, counts, P)
    squares = tiles.load_squares(product, row, buffers, counts, P)
    for step in gl.static_range(STEPS):
        for piece in gl.static_range(PIECES):
            mbarrier.wait(weights_full.index(step * PIECES + piece), 0)
        mbarrier.wait(inputs_full.index(step % SLOTS), step // SLOTS % 2)
        block = inputs.index(step % SLOTS).permute((1, 0))
        product = hopper.warpgroup_mma(weights.index(step), block, product, use_acc=step > 0, is_async=True)
        if step + SLOTS < STEPS:
            product = hopper.warpgroup_mma_wait(0, (product,))
            gl.thread_barrier()
            following = (row, start + (step + SLOTS) * T.depth)
            tiles.fetch(x, following, inputs.index(step % SLOTS), inputs_full.index(step % SLOTS))
    factors = tiles.norm_factors(tiles.accumulator(T.columns, T.rows), squares, buffers, P)
    tile = tiles.arrange(hopper.warpgroup_mma_wait(0, (product,)), P) * factors
    split = gl.program_id(2)
    epilogue.finish(
        tile, row, column, split, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
    )


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    release_next(T.early)
    STEPS: gl.constexpr = tiles.steps(P, T)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    row, column = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns
    start = gl.program_id(2) * STEPS * T.depth
    weights, weights_full = tiles.ring(w, STEPS, T.columns, T.depth), tiles.barriers(STEPS * T.depth // LINE)
    rings = (weights, weights_full, tiles.ring(x, SLOTS, T.rows, T.depth), tiles.barriers(SLOTS))
    hopper.fence_async_shared()
    counts = Counts(rows, tokens, offset, parts)
    gl.warp_specialize(
        [
            (_multiply, (x, rings, row, column, start, buffers, counts, P, T)),
            (_load, (w, weights, weights_full, column, start, T)),
        ],
        [1],
        [24],
    )
