"""Hopper's matrix product, in Gluon.

It does two things that Triton's own pipeliner cannot. Weights fill their ring of shared memory before the
previous kernel has ended. And the tokens are the tensor cores' short side, as a block plus a small tail, so
that 528 rows cost 2 x (256 + 16) rather than 5 x 128.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import PAIR_RUN, Counts, finish, inverse_rms, load_constants, load_residual, load_squares


def describe(matrix: torch.Tensor, rows: int, depth: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, depth], layout)


@gluon.jit
def _index(tile, SIZE: gl.constexpr, AXIS: gl.constexpr):
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, tile.type.layout)), 1 - AXIS)


@gluon.constexpr_function
def _row_major(columns, run, warps):
    lanes = min(32, columns // run)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _coalesce(tile):
    RUN: gl.constexpr = max(2, min(128 // tile.dtype.primitive_bitwidth, tile.numel // (32 * gl.num_warps())))
    return gl.convert_layout(tile, _row_major(tile.shape[1], RUN, gl.num_warps()))


@gluon.jit
def _arrange(tile, P: gl.constexpr):
    """Epilogues that read a value for each element work row by row; the others in the tensor cores' layout."""
    if P.kind == "rotary":
        tile = gl.convert_layout(tile, _row_major(tile.shape[1], 2 * PAIR_RUN, gl.num_warps()))
    elif P.kind == "residual":
        tile = _coalesce(tile)
    return tile


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, ROWS: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    DOWN: gl.constexpr = min(WARPS, COLUMNS // 16)
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [DOWN, WARPS // DOWN], [16, ROWS * DOWN // WARPS, 16])
    return gl.zeros([COLUMNS, ROWS], gl.float32, LAYOUT)


@gluon.jit
def _ring(source, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [SLOTS, source.block_shape[0], source.block_shape[1]], source.layout)


@gluon.jit
def _barriers(SLOTS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=1)
    return barriers


@gluon.jit
def _retire(barriers):
    SLOTS: gl.constexpr = barriers.shape[0]
    gl.thread_barrier()
    for slot in gl.static_range(SLOTS):
        mbarrier.invalidate(barriers.index(slot))


@gluon.jit
def _locate(turn, row_tiles, P: gl.constexpr, T: gl.constexpr):
    """The row, column and split of this block's `turn`-th tile. Neighbours share weights, for the L2 cache."""
    tile = gl.program_id(0) + turn * gl.num_programs(0)
    rest = tile // row_tiles
    return tile % row_tiles * (T.rows + T.tail), rest // T.splits * T.columns, rest % T.splits


@gluon.jit
def _fetch_weights(w, ring, full, slot, column, depth, wanted):
    mbarrier.expect(full.index(slot), w.block_type.nbytes, wanted)
    tma.async_copy_global_to_shared(w, [column, depth], full.index(slot), ring.index(slot), wanted)


@gluon.jit
def _fetch_inputs(x, x_tail, ring, tail_ring, full, slot, row, depth, wanted, T: gl.constexpr):
    mbarrier.expect(full.index(slot), (T.rows + T.tail) * T.depth * 2, wanted)
    tma.async_copy_global_to_shared(x, [row, depth], full.index(slot), ring.index(slot), wanted)
    if T.tail:
        tma.async_copy_global_to_shared(x_tail, [row + T.rows, depth], full.index(slot), tail_ring.index(slot), wanted)


@gluon.jit
def _load_constants(product, row, column, buffers, counts, P: gl.constexpr):
    return load_constants(_arrange(gl.permute(product, (1, 0)), P), row, column, buffers, counts, P, _index)


@gluon.jit
def _load_residual(product, row, column, buffers, counts, P: gl.constexpr):
    return load_residual(_arrange(gl.permute(product, (1, 0)), P), row, column, buffers, counts, P, _index)


@gluon.jit
def _load_squares(product, row, buffers, counts, P: gl.constexpr):
    tile = _arrange(gl.permute(product, (1, 0)), P)
    if tile.shape[0] > 64:
        tile = gl.convert_layout(tile, _row_major(1, 1, gl.num_warps()))  # A thread sums a row alone.
    return load_squares(tile, row, buffers, counts, P, _index)


@gluon.jit
def _finish(product, row, column, split, constants, residual, squares, buffers, counts, P: gl.constexpr):
    tile = _arrange(gl.permute(product, (1, 0)), P)
    if buffers.squares is not None:
        tile *= gl.convert_layout(inverse_rms(squares, P), gl.SliceLayout(1, tile.type.layout))[:, None]
    finish(tile, row, column, split, constants, residual, buffers, counts, P, _index, _coalesce)


@gluon.jit
def _load_all(product, row, column, buffers, counts, P: gl.constexpr):
    return (
        _load_constants(product, row, column, buffers, counts, P),
        _load_residual(product, row, column, buffers, counts, P),
        _load_squares(product, row, buffers, counts, P),
    )


@gluon.jit(do_not_specialize=Counts._fields)
def resident_matmul(x, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    """For few rows: a block's whole share of the weights is in shared memory before its inputs exist."""
    if T.early:
        release_next(True)
    counts = Counts(rows, tokens, offset, parts)
    row, column, split = gl.program_id(0) * T.rows, gl.program_id(1) * T.columns, gl.program_id(2)
    STEPS: gl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    SLOTS: gl.constexpr = min(T.stages, STEPS)
    start = split * STEPS * T.depth
    weights, weights_full = _ring(w, STEPS), _barriers(1)
    inputs, inputs_full = _ring(x, SLOTS), _barriers(SLOTS)
    hopper.fence_async_shared()
    mbarrier.expect(weights_full.index(0), STEPS * w.block_type.nbytes + (x.block_type.nbytes if T.warm else 0))
    if T.warm:
        tma.async_copy_global_to_shared(x, [rows, 0], weights_full.index(0), inputs.index(0))
    for step in gl.static_range(STEPS):
        tma.async_copy_global_to_shared(w, [column, start + step * T.depth], weights_full.index(0), weights.index(step))
    product = _zeros(T.columns, T.rows)
    constants = _load_constants(product, row, column, buffers, counts, P)
    if T.warm:
        mbarrier.wait(weights_full.index(0), 0)

    await_inputs(True)
    if not T.early:
        release_next(True)
    for step in gl.static_range(SLOTS):
        _fetch_inputs(x, x, inputs, inputs, inputs_full, step, row, start + step * T.depth, True, T)
    residual = _load_residual(product, row, column, buffers, counts, P)
    squares = _load_squares(product, row, buffers, counts, P)
    mbarrier.wait(weights_full.index(0), 0)
    for step in gl.static_range(STEPS):
        mbarrier.wait(inputs_full.index(step % SLOTS), step // SLOTS % 2)
        block = inputs.index(step % SLOTS).permute((1, 0))
        product = hopper.warpgroup_mma(weights.index(step), block, product, is_async=True)
        if step + SLOTS < STEPS:
            product = hopper.warpgroup_mma_wait(0, (product,))
            gl.thread_barrier()
            _fetch_inputs(x, x, inputs, inputs, inputs_full, step % SLOTS, row, start + (step + SLOTS) * T.depth, True, T)
    product = hopper.warpgroup_mma_wait(0, (product,))
    _finish(product, row, column, split, constants, residual, squares, buffers, counts, P)
    _retire(weights_full)
    _retire(inputs_full)


@gluon.jit(do_not_specialize=Counts._fields)
def streaming_matmul(x, x_tail, w, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    """For many rows: each block takes tiles in turn, and loads the next while it finishes the last."""
    release_next(True)
    counts = Counts(rows, tokens, offset, parts)
    STEPS: gl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    gl.static_assert(STEPS >= T.stages)
    row_tiles = gl.cdiv(rows, T.rows + T.tail)
    tiles = row_tiles * ((P.width + T.columns - 1) // T.columns * T.splits)
    turns = gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))
    weights, weights_full = _ring(w, T.stages), _barriers(T.stages)
    inputs, inputs_full = _ring(x, T.stages), _barriers(T.stages)
    tails = _ring(x_tail, T.stages) if T.tail else inputs
    hopper.fence_async_shared()

    AHEAD: gl.constexpr = T.stages - 1
    row, column, split = _locate(0, row_tiles, P, T)
    for first in gl.static_range(AHEAD):
        _fetch_weights(w, weights, weights_full, first, column, (split * STEPS + first) * T.depth, True)
    await_inputs(True)
    for first in gl.static_range(AHEAD):
        _fetch_inputs(x, x_tail, inputs, tails, inputs_full, first, row, (split * STEPS + first) * T.depth, True, T)

    for turn in range(turns):
        next_row, next_column, next_split = _locate(turn + 1, row_tiles, P, T)
        product = _zeros(T.columns, T.rows)
        loaded = _load_all(product, row, column, buffers, counts, P)
        if T.tail:
            tail = _zeros(T.columns, T.tail)
            tail_loaded = _load_all(tail, row + T.rows, column, buffers, counts, P)
        for step in range(STEPS):
            count = turn * STEPS + step
            slot, phase = count % T.stages, count // T.stages % 2
            mbarrier.wait(weights_full.index(slot), phase)
            mbarrier.wait(inputs_full.index(slot), phase)
            block = weights.index(slot)
            product = hopper.warpgroup_mma(block, inputs.index(slot).permute((1, 0)), product, is_async=True)
            if T.tail:
                tail = hopper.warpgroup_mma(block, tails.index(slot).permute((1, 0)), tail, is_async=True)
                product, tail = hopper.warpgroup_mma_wait(2, (product, tail))
            else:
                product = hopper.warpgroup_mma_wait(1, (product,))
            # Once every warp is past the previous step, its slot is free.
            gl.thread_barrier()
            free = (count + AHEAD) % T.stages
            same = step + AHEAD < STEPS
            wanted = same | (turn + 1 < turns)
            depth = (gl.where(same, split, next_split - 1) * STEPS + step + AHEAD) * T.depth
            _fetch_weights(w, weights, weights_full, free, gl.where(same, column, next_column), depth, wanted)
            _fetch_inputs(x, x_tail, inputs, tails, inputs_full, free, gl.where(same, row, next_row), depth, wanted, T)
        if T.tail:
            done, tail_done = hopper.warpgroup_mma_wait(0, (product, tail))
            _finish(tail_done, row + T.rows, column, split, *tail_loaded, buffers, counts, P)
        else:
            done = hopper.warpgroup_mma_wait(0, (product,))
        _finish(done, row, column, split, *loaded, buffers, counts, P)
        row, column, split = next_row, next_column, next_split
    _retire(weights_full)
    _retire(inputs_full)
