"""Layouts, shared-memory rings, and the epilogue's steps for a tile in Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.epilogue import PAIR_RUN

LINE = gl.constexpr(64)
"""16-bit elements in a swizzled line of shared memory. A wider tile is stored as tiles of this width."""


@gluon.constexpr_function
def steps(P, T):
    return -(-P.depth // (T.depth * T.splits))


@gluon.jit
def ring(source, SLOTS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, source.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(source.dtype, [SLOTS, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def barriers(SLOTS: gl.constexpr):
    slots = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(slots.index(slot), count=1)
    return slots


@gluon.jit
def fetch(source, corner, slot, full):
    mbarrier.expect(full, source.block_type.nbytes)
    target = slot._reinterpret(source.dtype, source.block_shape, source.layout)
    tma.async_copy_global_to_shared(source, corner, full, target)


@gluon.jit
def store(target, corner, tile, staging):
    """Through shared memory and the copy engine. Call `tma.store_wait` before the kernel ends."""
    tile = tile.to(target.dtype)
    tma.store_wait(0)
    gl.thread_barrier()
    staging._reinterpret(target.dtype, tile.shape, staging.layout).store(tile)
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(
        target, corner, staging._reinterpret(target.dtype, target.block_shape, target.layout)
    )


@gluon.jit
def accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr, INPUTS: gl.constexpr = gl.bfloat16):
    DEPTH: gl.constexpr = 256 // INPUTS.primitive_bitwidth
    WIDEST: gl.constexpr = min(COLUMNS, 128) if INPUTS.is_int8() else COLUMNS  # Triton stops short of 256.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, WIDEST, DEPTH])
    return gl.zeros([ROWS, COLUMNS], gl.int32 if INPUTS.is_int8() else gl.float32, LAYOUT)


@gluon.jit
def cut(product, ROWS: gl.constexpr):
    """A product is [columns, rows]. Returns it in pieces of at most ROWS rows, with no data moved."""
    if product.shape[1] <= ROWS:
        pieces = (product,)
    else:
        LAYOUT: gl.constexpr = accumulator(product.shape[0], product.shape[1] // 2).type.layout
        low, high = gl.split(
            gl.permute(gl.reshape(product, (product.shape[0], 2, product.shape[1] // 2)), (0, 2, 1))
        )
        low, high = (
            gl.convert_layout(low, LAYOUT, assert_trivial=True),
            gl.convert_layout(high, LAYOUT, assert_trivial=True),
        )
        pieces = cut(low, ROWS) + cut(high, ROWS)
    return pieces


@gluon.jit
def index(tile, SIZE: gl.constexpr, AXIS: gl.constexpr):
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, tile.type.layout)), 1 - AXIS)


@gluon.constexpr_function
def row_major(columns, run, warps, most_lanes=32):
    lanes = min(most_lanes, columns // run)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def coalesce(tile):
    RUN: gl.constexpr = max(1, min(128 // tile.dtype.primitive_bitwidth, tile.numel // (32 * gl.num_warps())))
    return gl.convert_layout(tile, row_major(tile.shape[1], RUN, gl.num_warps()))


@gluon.jit
def arrange(product, P: gl.constexpr):
    """A product is [columns, rows]. Epilogues that read a value for each element take it row by row."""
    tile = gl.permute(product.to(gl.float32), (1, 0))
    if P.kind == "rotary":
        tile = gl.convert_layout(tile, row_major(tile.shape[1], 2 * PAIR_RUN, gl.num_warps()))
    elif P.kind == "residual":
        # The fewer lanes share a row, the shorter the sum of its squares.
        LANES: gl.constexpr = max(8, 32 * gl.num_warps() // tile.shape[0])
        tile = gl.convert_layout(tile, row_major(tile.shape[1], 4, gl.num_warps(), LANES))
    return tile


@gluon.jit
def load_constants(product, row, column, buffers, counts, P: gl.constexpr):
    return epilogue.load_constants(arrange(product, P), row, column, buffers, counts, P, index)


@gluon.jit
def load_residual(product, row, column, buffers, counts, P: gl.constexpr):
    return epilogue.load_residual(arrange(product, P), row, column, buffers, counts, P, index)


@gluon.jit
def load_squares(product, row, buffers, counts, P: gl.constexpr):
    tile = arrange(product, P)
    # All threads share the sums of squares, and no more of them share a row than must.
    SHARING: gl.constexpr = max(1, 32 * gl.num_warps() // tile.shape[0])
    spread = gl.convert_layout(tile, row_major(SHARING, 1, gl.num_warps()))
    return epilogue.load_squares(spread, row, buffers, counts, P, index)


@gluon.jit
def norm_factors(product, squares, buffers, P: gl.constexpr):
    if buffers.squares is None:
        factors = 1.0
    else:
        LAYOUT: gl.constexpr = gl.SliceLayout(1, arrange(product, P).type.layout)
        factors = gl.convert_layout(epilogue.row_factors(squares, P), LAYOUT)[:, None]
    return factors
