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
from qi_kernels.gpu.eight_bit import widen
from qi_kernels.gpu.epilogue import Counts
from qi_kernels.gpu.hopper import tiles
from qi_kernels.gpu.matmul import find_band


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
def _locate(turn, rows, P: gl.constexpr, T: gl.constexpr):
    """The row, column and split of a tile.

    Neighbouring blocks share weights, for the L2 cache's sake, and take turns at the short last row of tiles.
    """
    ACROSS: gl.constexpr = (P.width + T.columns - 1) // T.columns * T.splits
    tile = gl.program_id(0) + turn * gl.num_programs(0)
    first, row_tiles, tile = find_band(tile, rows, T.rows + T.tail, ACROSS)
    rest = tile // row_tiles
    row_tile = (tile + rest // gl.cdiv(gl.num_programs(0), row_tiles)) % row_tiles
    return first + row_tile * (T.rows + T.tail), rest // T.splits * T.columns, rest % T.splits


@gluon.jit
def _fetch_weights(x, w, weights, full, slot, column, depth, T: gl.constexpr):
    mbarrier.expect(full.index(slot), w.block_type.nbytes + x.block_type.nbytes // T.rows * (T.rows + T.tail))
    tma.async_copy_global_to_shared(w, [column, depth], full.index(slot), weights.index(slot))


@gluon.jit
def _load(x, x_tail, w, rings, rows, P: gl.constexpr, T: gl.constexpr):
    weights, inputs, tails, full, empty = rings
    STEPS: gl.constexpr = tiles.steps(P, T)
    _, first_column, first_split = _locate(0, rows, P, T)
    for first in range(T.stages):
        _fetch_weights(x, w, weights, full, first, first_column, (first_split * STEPS + first) * T.depth, T)
    await_inputs(True)
    for turn in range(_turns(rows, P, T)):
        row, column, split = _locate(turn, rows, P, T)
        for step in range(STEPS):
            count, depth = turn * STEPS + step, (split * STEPS + step) * T.depth
            slot = count % T.stages
            if count >= T.stages:
                mbarrier.wait(empty.index(slot), (count // T.stages - 1) % 2)
                _fetch_weights(x, w, weights, full, slot, column, depth, T)
            tma.async_copy_global_to_shared(x, [row, depth], full.index(slot), inputs.index(slot))
            if T.tail:
                corner = (row + T.rows, depth)
                tma.async_copy_global_to_shared(x_tail, corner, full.index(slot), tails.index(slot))


@gluon.jit
def _wait(product, tail, RUNNING: gl.constexpr, WITH_TAIL: gl.constexpr):
    """Until only the last `RUNNING` steps are still on the tensor cores."""
    if WITH_TAIL:
        product, tail = hopper.warpgroup_mma_wait(2 * RUNNING, (product, tail))
    else:
        product = hopper.warpgroup_mma_wait(RUNNING, (product,))
    return product, tail


@gluon.jit
def _step(product, tail, count, rings, FIRST: gl.constexpr, WITH_TAIL: gl.constexpr, T: gl.constexpr):
    weights, inputs, tails, full, _ = rings
    slot = count % T.stages
    mbarrier.wait(full.index(slot), count // T.stages % 2)
    block, rows = weights.index(slot), inputs.index(slot).permute((1, 0))
    WIDENS: gl.constexpr = weights.dtype != inputs.dtype
    if WIDENS:
        block = widen(block.load(gl.DotOperandLayout(0, product.type.layout, 2)), inputs.dtype)
    product = hopper.warpgroup_mma(block, rows, product, use_acc=not FIRST, is_async=True)
    if WITH_TAIL:
        rows_after = tails.index(slot).permute((1, 0))
        tail = hopper.warpgroup_mma(block, rows_after, tail, use_acc=not FIRST, is_async=True)
    # Widened weights stand in registers, which the next step needs.
    return _wait(product, tail, 0 if WIDENS else 1, WITH_TAIL)


@gluon.jit
def _give_back(count, empty):
    gl.thread_barrier()
    mbarrier.arrive(empty.index(count % empty.shape[0]))


@gluon.jit
def _chunks(product, tail, WITH_TAIL: gl.constexpr, T: gl.constexpr):
    """The epilogue takes a few rows at a time: all of a large tile's operands would not fit in registers."""
    chunks = tiles.cut(product, T.chunk)
    if WITH_TAIL:
        chunks += tiles.cut(tail, T.chunk)
    return chunks


@gluon.jit
def _operands(chunk, row, column, buffers, counts, P: gl.constexpr):
    constants = tiles.load_constants(chunk, row, column, buffers, counts, P)
    return constants, tiles.load_residual(chunk, row, column, buffers, counts, P)


@gluon.jit
def _tile(
    turn, place, rings, outputs, buffers, counts, WITH_TAIL: gl.constexpr, P: gl.constexpr, T: gl.constexpr
):  # fmt: skip
    row, column, split = place
    first, empty = turn * tiles.steps(P, T), rings[4]
    product = tiles.accumulator(T.columns, T.rows, rings[1].dtype)
    tail = tiles.accumulator(T.columns, max(8, T.tail), rings[1].dtype)
    blanks = _chunks(product, tail, WITH_TAIL, T)
    AHEAD: gl.constexpr = _chunks_ahead(T)
    product, tail = _step(product, tail, first, rings, True, WITH_TAIL, T)
    # The epilogue's first loads are issued while the tensor cores have work.
    squares, operands = (), ()
    for at in gl.static_range(len(blanks)):
        squares += (tiles.load_squares(blanks[at], row + at * T.chunk, buffers, counts, P),)
        if at < AHEAD:
            operands += (_operands(blanks[at], row + at * T.chunk, column, buffers, counts, P),)
    for step in range(1, tiles.steps(P, T)):
        product, tail = _step(product, tail, first + step, rings, False, WITH_TAIL, T)
        _give_back(first + step - 1, empty)
    product, tail = _wait(product, tail, 0, WITH_TAIL)
    _give_back(first + tiles.steps(P, T) - 1, empty)

    chunks = _chunks(product, tail, WITH_TAIL, T)
    for at in gl.static_range(len(chunks)):
        if at + AHEAD < len(chunks):
            coming = row + (at + AHEAD) * T.chunk
            operands += (_operands(chunks[at + AHEAD], coming, column, buffers, counts, P),)
        corner = (split, row + at * T.chunk, column)
        _finish(chunks[at], squares[at], operands[at], corner, outputs, buffers, counts, P, T)


@gluon.jit
def _multiply(rings, outputs, buffers, counts, P: gl.constexpr, T: gl.constexpr):
    await_inputs(True)
    for turn in range(_turns(counts.rows, P, T)):
        place = _locate(turn, counts.rows, P, T)
        if T.tail and place[0] + T.rows < counts.rows:
            _tile(turn, place, rings, outputs, buffers, counts, True, P, T)
        else:
            _tile(turn, place, rings, outputs, buffers, counts, False, P, T)
    tma.store_wait(0)


@gluon.jit
def _finish(chunk, squares, operands, corner, outputs, buffers, counts, P: gl.constexpr, T: gl.constexpr):
    constants, residual = operands
    split, row, column = corner
    out, staging = outputs[chunk.shape[1] < T.chunk], outputs[2]
    tile = tiles.arrange(chunk, P) * tiles.norm_factors(chunk, squares, buffers, P)
    if out is None:
        epilogue.finish(
            tile, row, column, split, constants, residual, buffers, counts, P, tiles.index, tiles.coalesce
        )
    else:
        tile = epilogue.activate(tile, constants, P, out.dtype)
        tiles.store(out, (split, row, column // 2 if P.kind == "gated" else column), tile, staging)


@gluon.jit(do_not_specialize=Counts._fields)
def matmul(
    x, x_tail, w, out, out_tail, buffers, rows, tokens, offset, parts, P: gl.constexpr, T: gl.constexpr
):
    """`out` and `out_tail` are given for epilogues that write nothing else."""
    release_next(True)
    gl.static_assert(tiles.steps(P, T) >= T.stages)
    weights, inputs = tiles.ring(w, T.stages, T.columns, T.depth), tiles.ring(x, T.stages, T.rows, T.depth)
    tails = tiles.ring(x, T.stages, T.tail, T.depth) if T.tail else inputs
    rings = (weights, inputs, tails, tiles.barriers(T.stages), tiles.barriers(T.stages))
    staging = inputs if out is None else tiles.ring(out, 1, T.chunk, out.block_shape[2]).index(0)
    hopper.fence_async_shared()
    counts = Counts(rows, tokens, offset, parts)
    gl.warp_specialize(
        [
            (_multiply, (rings, (out, out_tail, staging), buffers, counts, P, T)),
            (_load, (x, x_tail, w, rings, rows, P, T)),
        ],
        [1],
        [24],
    )
