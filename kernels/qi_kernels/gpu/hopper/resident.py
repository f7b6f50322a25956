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
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import cluster, tiles
from qi_kernels.gpu.hopper.tiles import LINE


@gluon.jit
def _share(product, inbox, split, OWN: gl.constexpr):
    packets = tiles.cut(product, 8)
    EACH: gl.constexpr = OWN // 8
    for at in gl.static_range(len(packets)):
        cluster.send(packets[at], inbox, 4 * (split * EACH + at % EACH), at // EACH)


@gluon.jit
def _collect(own, inbox, SPLITS: gl.constexpr):
    """In a fixed order, so that equal inputs give equal bits."""
    blanks, sums = tiles.cut(own, 8), ()
    cluster.await_all(inbox)
    for at in gl.static_range(len(blanks)):
        total = cluster.read(blanks[at], inbox, 4 * at)
        for split in gl.static_range(1, SPLITS):
            total += cluster.read(blanks[at], inbox, 4 * (split * len(blanks) + at))
        sums += (total,)
    return tiles.glue(sums)


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    release_next(T.early)
    STEPS: gl.constexpr = tiles.steps(P, T)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    PIECES: gl.constexpr = STEPS * T.depth // LINE
    FLIGHT: gl.constexpr = min(T.flight, PIECES)
    counts = Counts(rows, tokens, offset, parts)
    row_tile, split = tiles.place(gl.program_id(2), T)
    row, column = row_tile * T.rows, gl.program_id(1) * T.columns
    # In a cluster, each block finishes a few of the rows.
    OWN: gl.constexpr = max(8, T.rows // T.splits) if T.clustered else T.rows
    own_row = row + split * OWN if T.clustered else row
    start = split * STEPS * T.depth
    weights, pieces_full = tiles.ring(w, STEPS, T.columns, T.depth), tiles.barriers(FLIGHT)
    inputs, inputs_full = tiles.ring(x, SLOTS, T.rows, T.depth), tiles.barriers(SLOTS)
    pieces = weights._reinterpret(w.dtype, [PIECES, weights.shape[1], LINE], w.layout)
    if T.clustered:
        inbox = cluster.open_inbox(T.splits * OWN // 2)
    hopper.fence_async_shared()
    for piece in range(PIECES):
        full = pieces_full.index(piece % FLIGHT)
        mbarrier.wait(full, (piece // FLIGHT + 1) % 2)
        gl.thread_barrier()
        tiles.fetch(w, (column, start + piece * LINE), pieces.index(piece), full)
    product, own = tiles.accumulator(T.columns, T.rows), tiles.accumulator(T.columns, OWN)
    constants = tiles.load_constants(own, own_row, column, buffers, counts, P)

    await_inputs(True)
    release_next(not T.early)
    for step in gl.static_range(SLOTS):
        tiles.fetch(x, (row, start + step * T.depth), inputs.index(step), inputs_full.index(step))
    residual = tiles.load_residual(own, own_row, column, buffers, counts, P)
    squares = tiles.load_squares(own, own_row, buffers, counts, P)
    for last in gl.static_range(PIECES - FLIGHT, PIECES):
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
    factors = tiles.norm_factors(own, squares, buffers, P)
    product = hopper.warpgroup_mma_wait(0, (product,))
    if T.clustered:
        _share(product, inbox, split, OWN)
    # Only from here on may the epilogue's scratch space be laid over the operands.
    gl.thread_barrier()
    weights._keep_alive()
    inputs._keep_alive()
    if own_row < row + T.rows:
        own = _collect(own, inbox, T.splits) if T.clustered else product
        tile, part = tiles.arrange(own, P) * factors, 0 if T.clustered else split
        epilogue.finish(
            tile, own_row, column, part, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
        )
    pieces_full._keep_alive()
    inputs_full._keep_alive()
