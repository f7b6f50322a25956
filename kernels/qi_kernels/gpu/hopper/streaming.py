"""The product for many rows: one warp loads, the others multiply, and each block takes tiles in turn.

The tokens are the tensor cores' short side, as a block plus a small tail, so that 528 rows cost
2 x (256 + 16) rather than 5 x 128.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles


@gluon.constexpr_function
def _steps(P, T):
    return -(-P.depth // (T.depth * T.splits))


@gluon.jit
def _turns(rows, P: gl.constexpr, T: gl.constexpr):
    count = gl.cdiv(rows, T.rows + T.tail) * ((P.width + T.columns - 1) // T.columns * T.splits)
    return gl.cdiv(count - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _locate(turn, rows, T: gl.constexpr):
    """The row, column and split of a tile. Neighbouring blocks share weights, for the L2 cache's sake."""
    tile, row_tiles = gl.program_id(0) + turn * gl.num_programs(0), gl.cdiv(rows, T.rows + T.tail)
    rest = tile // row_tiles
    return tile % row_tiles * (T.rows + T.tail), rest // T.splits * T.columns, rest % T.splits


@gluon.jit
def _fetch_weights(w, weights, full, slot, column, depth, T: gl.constexpr):
    mbarrier.expect(full.index(slot), (T.rows + T.tail + T.columns) * T.depth * 2)
    tma.async_copy_global_to_shared(w, [column, depth], full.index(slot), weights.index(slot))


@gluon.jit
def _load(x, x_tail, w, weights, inputs, tails, full, empty, rows, P: gl.constexpr, T: gl.constexpr):
    STEPS: gl.constexpr = _steps(P, T)
    _, first_column, first_split = _locate(0, rows, T)
    STAGES: gl.constexpr = T.stages
    for first in gl.static_range(STAGES):
        _fetch_weights(w, weights, full, first, first_column, (first_split * STEPS + first) * T.depth, T)
    await_inputs(True)
    for turn in range(_turns(rows, P, T)):
        row, column, split = _locate(turn, rows, T)
        for step in range(STEPS):
            count, depth = turn * STEPS + step, (split * STEPS + step) * T.depth
            slot = count % T.stages
            if count >= T.stages:
                mbarrier.wait(empty.index(slot), (count // T.stages - 1) % 2)
                _fetch_weights(w, weights, full, slot, column, depth, T)
            tma.async_copy_global_to_shared(x, [row, depth], full.index(slot), inputs.index(slot))
            if T.tail:
                tma.async_copy_global_to_shared(
                    x_tail, [row + T.rows, depth], full.index(slot), tails.index(slot)
                )


@gluon.jit
def _finish(product, row, column, split, constants, row_inputs, buffers, counts, P: gl.constexpr):
    factors = tiles.norm_factors(product, row_inputs[1], buffers, P)
    tiles.finish(product, factors, row, column, split, constants, row_inputs[0], buffers, counts, P)


@gluon.jit
def _multiply(weights, inputs, tails, full, empty, buffers, counts, P: gl.constexpr, T: gl.constexpr):
    STEPS: gl.constexpr = _steps(P, T)
    await_inputs(True)
    for turn in range(_turns(counts.rows, P, T)):
        row, column, split = _locate(turn, counts.rows, T)
        product = tiles.accumulator(T.columns, T.rows)
        constants = tiles.load_constants(product, row, column, buffers, counts, P)
        row_inputs = tiles.load_rows(product, row, column, buffers, counts, P)
        if T.tail:
            tail = tiles.accumulator(T.columns, T.tail)
            tail_constants = tiles.load_constants(tail, row + T.rows, column, buffers, counts, P)
            tail_inputs = tiles.load_rows(tail, row + T.rows, column, buffers, counts, P)
        for step in range(STEPS):
            count = turn * STEPS + step
            slot = count % T.stages
            mbarrier.wait(full.index(slot), count // T.stages % 2)
            block = weights.index(slot)
            product = hopper.warpgroup_mma(block, inputs.index(slot).permute((1, 0)), product, is_async=True)
            if T.tail:
                tail = hopper.warpgroup_mma(block, tails.index(slot).permute((1, 0)), tail, is_async=True)
                product, tail = hopper.warpgroup_mma_wait(2, (product, tail))
            else:
                product = hopper.warpgroup_mma_wait(1, (product,))
            gl.thread_barrier()  # Every warp is past the previous step, so its slot is free.
            mbarrier.arrive(empty.index((count + T.stages - 1) % T.stages), pred=count > 0)
        if T.tail:
            product, tail = hopper.warpgroup_mma_wait(0, (product, tail))
            _finish(tail, row + T.rows, column, split, tail_constants, tail_inputs, buffers, counts, P)
        else:
            product = hopper.warpgroup_mma_wait(0, (product,))
        _finish(product, row, column, split, constants, row_inputs, buffers, counts, P)


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, x_tail, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    release_next(True)
    gl.static_assert(_steps(P, T) >= T.stages)
    weights, inputs = tiles.ring(w, T.stages, T.columns, T.depth), tiles.ring(x, T.stages, T.rows, T.depth)
    tails = tiles.ring(x, T.stages, T.tail, T.depth) if T.tail else inputs
    full, empty = tiles.barriers(T.stages), tiles.barriers(T.stages)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (
                _multiply,
                (weights, inputs, tails, full, empty, buffers, Counts(rows, tokens, offset, parts), P, T),
            ),
            (_load, (x, x_tail, w, weights, inputs, tails, full, empty, rows, P, T)),
        ],
        [1],
        [24],
    )
