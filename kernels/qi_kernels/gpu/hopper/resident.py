"""Products for few rows, where a block's whole share of the weights is on chip before its inputs exist."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles


@gluon.jit
def _fetch(x, row, depth, slots, full, SLOT: gl.constexpr):
    mbarrier.expect(full.index(SLOT), x.block_type.nbytes)
    tma.async_copy_global_to_shared(x, [row, depth], full.index(SLOT), slots.index(SLOT))


@gluon.jit
def _draw(ahead, ahead_bytes):
    if ahead is not None:
        blocks = gl.num_programs(0) * gl.num_programs(1) * gl.num_programs(2)
        block = gl.program_id(0) + gl.num_programs(0) * (
            gl.program_id(1) + gl.num_programs(1) * gl.program_id(2)
        )
        lane = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        for start in range(block * 16384, ahead_bytes, blocks * 16384):
            gl.inline_asm_elementwise(
                "{ .reg .pred p; setp.eq.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 16384; } // $0",
                "=r,l,r",
                [ahead + start // 2 + lane * 0, lane],
                dtype=gl.int32,
                is_pure=False,
                pack=1,
            )


@gluon.jit(do_not_specialize=(*Counts._fields, "ahead_bytes"))
def in_shared(
    x, w, ahead, ahead_bytes, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr
):
    release_next(T.early)
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns, gl.program_id(2)
    STEPS: gl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    start = split * STEPS * T.depth
    weights, weights_full = tiles.ring(w, STEPS, T.columns, T.depth), tiles.barriers(1)
    inputs, inputs_full = tiles.ring(x, SLOTS, T.rows, T.depth), tiles.barriers(SLOTS)
    hopper.fence_async_shared()
    mbarrier.expect(weights_full.index(0), STEPS * w.block_type.nbytes)
    for step in gl.static_range(STEPS):
        tma.async_copy_global_to_shared(
            w, [column, start + step * T.depth], weights_full.index(0), weights.index(step)
        )
    product = tiles.accumulator(T.columns, T.rows)
    constants = tiles.load_constants(product, row, column, buffers, counts, P)

    await_inputs(True)
    release_next(not T.early)
    residual, squares = tiles.load_rows(product, row, column, buffers, counts, P)
    for step in gl.static_range(SLOTS):
        _fetch(x, row, start + step * T.depth, inputs, inputs_full, step)
    mbarrier.wait(weights_full.index(0), 0)
    for step in gl.static_range(STEPS):
        mbarrier.wait(inputs_full.index(step % SLOTS), step // SLOTS % 2)
        block = inputs.index(step % SLOTS).permute((1, 0))
        product = hopper.warpgroup_mma(weights.index(step), block, product, is_async=True)
        if step + SLOTS < STEPS:
            product = hopper.warpgroup_mma_wait(0, (product,))
            gl.thread_barrier()
            _fetch(x, row, start + (step + SLOTS) * T.depth, inputs, inputs_full, step % SLOTS)
    _draw(ahead, ahead_bytes)
    factors = tiles.norm_factors(tiles.accumulator(T.columns, T.rows), squares, buffers, P)
    product = hopper.warpgroup_mma_wait(0, (product,))
    tiles.finish(product, factors, row, column, split, constants, residual, buffers, counts, P)
    # The epilogue's scratch space must not be laid over these.
    weights._keep_alive()
    inputs._keep_alive()
    weights_full._keep_alive()
    inputs_full._keep_alive()


@gluon.jit
def _along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr):
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    values = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(values, FIRST), SECOND)


@gluon.jit(do_not_specialize=Counts._fields)
def in_registers(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    """For a deep, narrow product. Warps split the depth, so that no second kernel has to join the parts."""
    release_next(T.early)
    counts = Counts(rows, tokens, offset, parts)
    row, column = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = T.rows
    COLUMNS: gl.constexpr = T.columns
    SHARE: gl.constexpr = P.depth // WARPS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # Runs of 8 let each thread load its own fragments, 16 bytes at a time, with no pass through shared memory.
    X: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    W: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    weights = gl.load(
        w + (column + _along(T.columns, 2, W)) * P.depth + _along(WARPS, 0, W) * SHARE + _along(SHARE, 1, W)
    )
    parts_of_tile = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, MMA)
    blank = gl.zeros([ROWS, COLUMNS], gl.float32, gl.SliceLayout(0, MMA))
    constants = epilogue.load_constants(blank, row, column, buffers, counts, P, tiles.index)

    await_inputs(True)
    release_next(not T.early)
    at = row + _along(T.rows, 1, X)
    residual = epilogue.load_residual(blank, row, column, buffers, counts, P, tiles.index)
    if T.stages > 1:
        gl.thread_barrier()
    inputs = gl.load(x + at * P.depth + _along(WARPS, 0, X) * SHARE + _along(SHARE, 2, X), at < rows, 0.0)
    if T.stages == 1:
        gl.thread_barrier()
    tile = gl.sum(ampere.mma_v2(inputs, weights, parts_of_tile), 0)
    epilogue.finish(
        tile, row, column, 0, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
    )
