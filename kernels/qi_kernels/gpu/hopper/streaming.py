"""The product for many rows: one warp loads, the others multiply, and each block takes tiles in turn.

The tokens are the tensor cores' short side, as a block plus a small tail, so that 528 rows cost
256 + 16 + 256 rather than 5 x 128.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles


@gluon.constexpr_function
def _steps(P, T):
    return -(-P.depth // (T.depth * T.splits))


@gluon.constexpr_function
def _chunks_ahead(T):
    """How many chunks' operands fit in the registers that the sums leave."""
    sums, chunk = ((rows * T.columns) // (32 * T.warps) for rows in (T.rows + T.tail, T.chunk))
    return max(1, (160 - sums) // chunk)


@gluon.jit
def _turns(rows, P: gl.constexpr, T: gl.constexpr):
    count = gl.cdiv(rows, T.rows + T.tail) * ((P.width + T.columns - 1) // T.columns * T.splits)
    return gl.cdiv(count - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _locate(turn, rows, T: gl.constexpr):
    """The row, column and split of a tile.

    Neighbouring blocks share weights, for the L2 cache's sake, and take turns at the short last row of tiles.
    """
    tile, row_tiles = gl.program_id(0) + turn * gl.num_programs(0), gl.cdiv(rows, T.rows + T.tail)
    rest = tile // row_tiles
    row_tile = (tile + rest // gl.cdiv(gl.num_programs(0), row_tiles)) % row_tiles
    return row_tile * (T.rows + T.tail), rest // T.splits * T.columns, rest % T.splits


@gluon.jit
def _fetch_weights(w, weights, full, slot, column, depth, P: gl.constexpr, T: gl.constexpr):
    mbarrier.expect(full.index(slot), (T.rows + T.tail + T.columns) * T.depth * 2)
    if T.tiled:  # LAB
        column, depth = column * (P.depth // T.depth) + depth // T.depth * T.columns, 0
    tma.async_copy_global_to_shared(w, [column, depth], full.index(slot), weights.index(slot))


@gluon.jit
def _load(x, x_tail, w, rings, rows, P: gl.constexpr, T: gl.constexpr):
    weights, inputs, tails, full, empty = rings
    STEPS: gl.constexpr = _steps(P, T)
    _, first_column, first_split = _locate(0, rows, T)
    for first in range(T.stages):
        _fetch_weights(w, weights, full, first, first_column, (first_split * STEPS + first) * T.depth, P, T)
    await_inputs(True)
    for turn in range(_turns(rows, P, T)):
        row, column, split = _locate(turn, rows, T)
        for step in range(STEPS):
            count, depth = turn * STEPS + step, (split * STEPS + step) * T.depth
            slot = count % T.stages
            if count >= T.stages:
                mbarrier.wait(empty.index(slot), (count // T.stages - 1) % 2)
                _fetch_weights(w, weights, full, slot, column, depth, P, T)
            tma.async_copy_global_to_shared(x, [row, depth], full.index(slot), inputs.index(slot))
            if T.tail:
                corner = (row + T.rows, depth)
                tma.async_copy_global_to_shared(x_tail, corner, full.index(slot), tails.index(slot))


@gluon.jit
def _accumulate(product, tail, turn, rings, WITH_TAIL: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    weights, inputs, tails, full, empty = rings
    for step in range(_steps(P, T)):
        count = turn * _steps(P, T) + step
        slot = count % T.stages
        mbarrier.wait(full.index(slot), count // T.stages % 2)
        block = weights.index(slot)
        product = hopper.warpgroup_mma(block, inputs.index(slot).permute((1, 0)), product, is_async=True)
        if WITH_TAIL:
            tail = hopper.warpgroup_mma(block, tails.index(slot).permute((1, 0)), tail, is_async=True)
            product, tail = hopper.warpgroup_mma_wait(2, (product, tail))
        else:
            product = hopper.warpgroup_mma_wait(1, (product,))
        gl.thread_barrier()  # Every warp is past the previous step, so its slot is free.
        mbarrier.arrive(empty.index((count + T.stages - 1) % T.stages), pred=step > 0)
    if WITH_TAIL:
        product, tail = hopper.warpgroup_mma_wait(0, (product, tail))
    else:
        product = hopper.warpgroup_mma_wait(0, (product,))
    gl.thread_barrier()
    mbarrier.arrive(empty.index(((turn + 1) * _steps(P, T) - 1) % T.stages))
    return product, tail


@gluon.jit
def _chunks(product, tail, T: gl.constexpr):
    """The epilogue takes a few rows at a time: all of a large tile's operands would not fit in registers."""
    chunks = tiles.cut(product, T.chunk)
    if T.tail:
        chunks += tiles.cut(tail, T.chunk)
    return chunks


@gluon.jit
def _operands(chunk, row, column, buffers, counts, P: gl.constexpr):
    constants = tiles.load_constants(chunk, row, column, buffers, counts, P)
    return constants, tiles.load_residual(chunk, row, column, buffers, counts, P)


@gluon.jit
def _multiply(rings, outs, staging, buffers, counts, P: gl.constexpr, T: gl.constexpr):
    await_inputs(True)
    AHEAD: gl.constexpr = _chunks_ahead(T)
    for turn in range(_turns(counts.rows, P, T)):
        row, column, split = _locate(turn, counts.rows, T)
        product, tail = tiles.accumulator(T.columns, T.rows), tiles.accumulator(T.columns, max(8, T.tail))
        chunks = _chunks(product, tail, T)
        squares, operands = (), ()
        for at in gl.static_range(len(chunks)):
            squares += (tiles.load_squares(chunks[at], row + at * T.chunk, buffers, counts, P),)
            if at < AHEAD:
                operands += (_operands(chunks[at], row + at * T.chunk, column, buffers, counts, P),)

        if T.tail and row + T.rows < counts.rows:
            product, tail = _accumulate(product, tail, turn, rings, True, P, T)
        else:
            product, tail = _accumulate(product, tail, turn, rings, False, P, T)

        chunks = _chunks(product, tail, T)
        for at in gl.static_range(len(chunks)):
            if at + AHEAD < len(chunks):
                coming = row + (at + AHEAD) * T.chunk
                operands += (_operands(chunks[at + AHEAD], coming, column, buffers, counts, P),)
            _finish(
                chunks[at], squares[at], operands[at], row + at * T.chunk, column, split,
                outs[chunks[at].shape[1] < T.chunk] if outs is not None else None, staging, buffers, counts, P,
            )  # fmt: skip
    tma.store_wait(0)


@gluon.jit
def _finish(chunk, squares, operands, row, column, split, out, staging, buffers, counts, P: gl.constexpr):
    constants, residual = operands
    tile = tiles.arrange(chunk, P) * tiles.norm_factors(chunk, squares, buffers, P)
    if out is None:
        epilogue.finish(
            tile, row, column, split, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
        )
    else:
        tile = epilogue.activate(tile, constants, P, out.dtype)
        tiles.store(out, (row, column // 2 if P.kind == "gated" else column), tile, staging)


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(x, x_tail, w, outs, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr):
    """`outs` describe the output, in chunks and in tails, for epilogues that write nothing else."""
    release_next(True)
    gl.static_assert(_steps(P, T) >= T.stages)
    weights, inputs = tiles.ring(w, T.stages, T.columns, T.depth), tiles.ring(x, T.stages, T.rows, T.depth)
    tails = tiles.ring(x, T.stages, T.tail, T.depth) if T.tail else inputs
    rings = (weights, inputs, tails, tiles.barriers(T.stages), tiles.barriers(T.stages))
    staging = (
        inputs if outs is None else gl.allocate_shared_memory(x.dtype, outs[0].block_shape, outs[0].layout)
    )
    hopper.fence_async_shared()
    counts = Counts(rows, tokens, offset, parts)
    gl.warp_specialize(
        [
            (_multiply, (rings, outs, staging, buffers, counts, P, T)),
            (_load, (x, x_tail, w, rings, rows, P, T)),
        ],
        [1],
        [24],
    )
