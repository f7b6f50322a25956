"""Products for few rows, where a block's whole share of the weights is on chip before its inputs exist.

The weights come in pieces, only `T.flight` of them at a time. Asked for all at once, they would fill the
memory system's queues, and the small loads of the kernel still running would wait behind them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles

PIECE = gl.constexpr(64)


@gluon.jit(do_not_specialize=Counts._fields)
def in_shared(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    release_next(T.release == "start")
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns, gl.program_id(2)
    STEPS: gl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    PIECES: gl.constexpr = STEPS * T.depth // PIECE
    start = split * STEPS * T.depth
    weights = tiles.ring(w, STEPS, T.columns, T.depth)
    pieces = weights._reinterpret(w.dtype, [PIECES, weights.shape[1], PIECE], w.layout)
    FLIGHT: gl.constexpr = min(T.flight, PIECES)
    pieces_full = tiles.barriers(FLIGHT)
    inputs, inputs_full = tiles.ring(x, SLOTS, T.rows, T.depth), tiles.barriers(SLOTS)
    hopper.fence_async_shared()
    for piece in range(PIECES):
        mbarrier.wait(pieces_full.index(piece % FLIGHT), (piece // FLIGHT + 1) % 2)
        gl.thread_barrier()
        corner = (
            (column * (P.depth // PIECE) + (start + piece * PIECE) // PIECE * T.columns, 0)
            if T.tiled
            else (column, start + piece * PIECE)
        )
        tiles.fetch(w, corner, pieces.index(piece), pieces_full.index(piece % FLIGHT))
    release_next(T.release == "loaded")
    product = tiles.accumulator(T.columns, T.rows)
    constants = tiles.load_constants(product, row, column, buffers, counts, P)

    await_inputs(True)
    release_next(T.release == "awaited")
    for step in gl.static_range(SLOTS):
        tiles.fetch(x, (row, start + step * T.depth), inputs.index(step), inputs_full.index(step))
    residual = tiles.load_residual(product, row, column, buffers, counts, P)
    squares = tiles.load_squares(product, row, buffers, counts, P)
    for last in gl.static_range(PIECES - FLIGHT, PIECES):
        mbarrier.wait(pieces_full.index(last % FLIGHT), last // FLIGHT % 2)
    JOIN: gl.constexpr = T.join
    for again in gl.static_range(JOIN):  # LAB
        for step in gl.static_range(SLOTS):
            mbarrier.wait(inputs_full.index(step), again % 2)
            gl.thread_barrier()
            tiles.fetch(x, (row, start + step * T.depth), inputs.index(step), inputs_full.index(step))
    for step in gl.static_range(STEPS):
        mbarrier.wait(inputs_full.index(step % SLOTS), (step // SLOTS + T.join) % 2)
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


@gluon.jit
def _along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    values = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(values, FIRST), SECOND)


@gluon.jit
def _await_arrival(loaded):
    """A thread stalls only when it uses what it loaded. This is a use that the compiler cannot remove."""
    use: gl.constexpr = "{ .reg .pred p; setp.eq.b32 p, $1, -1; @p nanosleep.u32 0; mov.b32 $0, $1; }"
    gl.inline_asm_elementwise(use, "=r,r", [loaded], dtype=loaded.dtype, is_pure=False, pack=2)


@gluon.jit(do_not_specialize=Counts._fields)
def in_registers(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    """For a deep, narrow product. Warps split the depth, so that no second kernel has to join the parts."""
    release_next(T.release == "start")
    counts = Counts(rows, tokens, offset, parts)
    row, column = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = T.rows
    COLUMNS: gl.constexpr = T.columns
    SHARE: gl.constexpr = T.depth // WARPS
    PIECES: gl.constexpr = P.depth // T.depth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # Runs of 8 let each thread load its own fragments, 16 bytes at a time, with no pass through shared memory.
    X: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    W: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    w += (column + _along(T.columns, 2, W)) * P.depth + _along(WARPS, 0, W) * SHARE + _along(SHARE, 1, W)
    weights = ()
    for piece in gl.static_range(PIECES):
        if piece >= T.flight:
            _await_arrival(weights[piece - T.flight])
        weights += (gl.load(w + piece * T.depth, cache_modifier=".cg"),)
    release_next(T.release == "loaded")
    shares = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, MMA)
    blank = gl.sum(tiles.stack(shares), 0)
    constants = epilogue.load_constants(blank, row, column, buffers, counts, P, tiles.index)
    at = gl.minimum(row + _along(T.rows, 1, X), rows - 1)
    x += at * P.depth + _along(WARPS, 0, X) * SHARE + _along(SHARE, 2, X)

    await_inputs(True)
    release_next(T.release == "awaited")
    inputs = ()
    for piece in gl.static_range(PIECES):
        inputs += (gl.load(x + piece * T.depth, cache_modifier=".cg"),)
    residual = epilogue.load_residual(blank, row, column, buffers, counts, P, tiles.index)
    squares = epilogue.load_squares(blank, row, buffers, counts, P, tiles.index)
    if T.stages > 1:
        gl.thread_barrier()  # Keeps the compiler from putting loads off until the products need them.
    for piece in gl.static_range(PIECES):
        shares = ampere.mma_v2(inputs[piece], weights[piece], shares)
    tile = gl.sum(tiles.stack(shares), 0)
    if buffers.squares is not None:
        tile *= epilogue.inverse_rms(squares, P)[:, None]
    epilogue.finish(
        tile, row, column, 0, constants, residual, buffers, counts, P, tiles.index, epilogue.plain_coalesce
    )
