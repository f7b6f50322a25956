"""The product for few rows and a deep, narrow matrix, which waits for its inputs in the registers.

Warps split the depth, so no second kernel has to join the parts. Loads are paced as in `resident`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.eight_bit import widen
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles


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


@gluon.constexpr_function
def _stacked(count, rows, columns, warps):
    run = max(1, rows * columns // (32 * warps))
    return gl.BlockedLayout(
        [count, 1, run], [1, 32 * run // columns, columns // run], [1, warps, 1], [2, 1, 0]
    )


@gluon.jit
def _stack(shares):
    """Give each thread all the warps' shares of its own elements."""
    return gl.convert_layout(
        shares, _stacked(shares.shape[0], shares.shape[1], shares.shape[2], gl.num_warps())
    )


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    gl.static_assert(P.kind == "residual")
    release_next(True)
    counts = Counts(rows, tokens, offset, parts)
    row, column = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = T.rows
    COLUMNS: gl.constexpr = T.columns
    SHARE: gl.constexpr = T.depth // WARPS
    PIECES: gl.constexpr = P.depth // T.depth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # Runs of 8 let each thread load its own fragments, 16 bytes at a time, past shared memory.
    X: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    W: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    w += (column + _along(T.columns, 2, W)) * P.depth + _along(WARPS, 0, W) * SHARE + _along(SHARE, 1, W)
    weights = ()
    for piece in gl.static_range(PIECES):
        if piece >= T.flight:
            _await_arrival(widen(weights[piece - T.flight], x.dtype.element_ty))
        weights += (gl.load(w + piece * T.depth, cache_modifier=".cg"),)
    shares = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, MMA)
    blank = gl.sum(_stack(shares), 0)
    constants = epilogue.load_constants(blank, row, column, buffers, counts, P, tiles.index)
    at = gl.minimum(row + _along(T.rows, 1, X), rows - 1)
    x += at * P.depth + _along(WARPS, 0, X) * SHARE + _along(SHARE, 2, X)

    await_inputs(True)
    inputs = ()
    for piece in gl.static_range(PIECES):
        inputs += (gl.load(x + piece * T.depth, cache_modifier=".cg"),)
    residual = epilogue.load_residual(blank, row, column, buffers, counts, P, tiles.index)
    gl.thread_barrier()  # Keeps the compiler from putting loads off until the products need them.
    for piece in gl.static_range(PIECES):
        shares = ampere.mma_v2(inputs[piece], widen(weights[piece], inputs[piece].dtype), shares)
    tile = gl.sum(_stack(shares), 0)
    epilogue.finish(
        tile, row, column, 0, constants, residual, buffers, counts, P, tiles.index, epilogue.plain_coalesce
    )
