"""Layouts, shared-memory rings, and the epilogue's steps for a tile in Gluon."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qi_kernels.gpu import epilogue
from qi_kernels.gpu.epilogue import PAIR_RUN


def describe(tensor: torch.Tensor, *block: int) -> TensorDescriptor:
    """For the copy engine (TMA), which reads zeros beyond the tensor's edges."""
    return TensorDescriptor.from_tensor(tensor, list(block), gl.NVMMASharedLayout(128, 16, rank=len(block)))


@gluon.jit
def ring(source, SLOTS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [SLOTS, ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16))


@gluon.jit
def barriers(SLOTS: gl.constexpr):
    slots = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(slots.index(slot), count=1)
    return slots


@gluon.jit
def accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.zeros(
        [ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    )


@gluon.jit
def index(tile, SIZE: gl.constexpr, AXIS: gl.constexpr):
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, tile.type.layout)), 1 - AXIS)


@gluon.constexpr_function
def row_major(columns, run, warps):
    lanes = min(32, columns // run)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def coalesce(tile):
    RUN: gl.constexpr = max(1, min(128 // tile.dtype.primitive_bitwidth, tile.numel // (32 * gl.num_warps())))
    return gl.convert_layout(tile, row_major(tile.shape[1], RUN, gl.num_warps()))


@gluon.jit
def _arrange(product, P: gl.constexpr):
    """A product is [columns, rows]. Epilogues that read a value for each element take it row by row."""
    tile = gl.permute(product, (1, 0))
    if P.kind == "rotary":
        tile = gl.convert_layout(tile, row_major(tile.shape[1], 2 * PAIR_RUN, gl.num_warps()))
    elif P.kind == "residual":
        tile = coalesce(tile)
    return tile


@gluon.jit
def load_constants(product, row, column, buffers, counts, P: gl.constexpr):
    return epilogue.load_constants(_arrange(product, P), row, column, buffers, counts, P, index)


@gluon.jit
def load_rows(product, row, column, buffers, counts, P: gl.constexpr):
    tile = _arrange(product, P)
    residual = epilogue.load_residual(tile, row, column, buffers, counts, P, index)
    # All threads share the sums of squares, and no more of them share a row than must.
    SHARING: gl.constexpr = max(1, 32 * gl.num_warps() // tile.shape[0])
    spread = gl.convert_layout(tile, row_major(SHARING, 1, gl.num_warps()))
    return residual, epilogue.load_squares(spread, row, buffers, counts, P, index)


@gluon.jit
def norm_factors(product, squares, buffers, P: gl.constexpr):
    if buffers.squares is None:
        factors = 1.0
    else:
        LAYOUT: gl.constexpr = gl.SliceLayout(1, _arrange(product, P).type.layout)
        factors = gl.convert_layout(epilogue.inverse_rms(squares, P), LAYOUT)[:, None]
    return factors


@gluon.jit
def finish(product, factors, row, column, split, constants, residual, buffers, counts, P: gl.constexpr):
    tile = _arrange(product, P) * factors
    epilogue.finish(tile, row, column, split, constants, residual, buffers, counts, P, index, coalesce)
