"""The descriptors, grids and register limits of the Hopper kernels."""

import math
from typing import Any

from torch import Tensor
from triton import next_power_of_2
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qi_kernels.gpu import Launch
from qi_kernels.gpu.epilogue import Buffers, Counts, Product
from qi_kernels.gpu.hopper import attention, registers, resident, streaming
from qi_kernels.gpu.hopper.tiles import LINE
from qi_kernels.tactics import ELEMENTWISE, Tactic


def matmul(
    launch: Launch, grid: tuple[int, ...], sms: int, x: Tensor, w: Tensor,
    buffers: Buffers, counts: Counts, product: Product, tactic: Tactic,
) -> None:  # fmt: skip
    rest = (buffers, *counts, product, tactic)
    if tactic.kernel == "registers":
        launch(registers.matmul, grid, x, w, *rest, num_warps=tactic.warps)
        return
    inputs = _describe(x, tactic.rows, tactic.depth)
    if tactic.kernel == "resident":
        weights = _describe(w, tactic.columns, LINE.value) if w.dtype == x.dtype else w
        launch(resident.matmul, grid, inputs, weights, *rest, num_warps=tactic.warps)
        return

    tail, columns = tactic.tail or tactic.rows, tactic.columns // (2 if product.kind == "gated" else 1)
    operands = (inputs, _describe(x, tail, tactic.depth), _describe(w, tactic.columns, tactic.depth))
    outs = [None, None]
    if product.kind in ELEMENTWISE and columns >= LINE.value:
        out = buffers.out.view(tactic.splits, counts.rows, -1)
        outs = [_describe(out, 1, min(rows, tactic.chunk), columns) for rows in (tactic.rows, tail)]
    blocks = min(math.prod(grid), sms * tactic.blocks)
    # The loading warp is allotted a whole group of four.
    most_registers = min(248, 2**16 // (tactic.blocks * 32 * (tactic.warps + 4)) // 8 * 8)
    launch(
        streaming.matmul, (blocks,), *operands, *outs, *rest, num_warps=tactic.warps, maxnreg=most_registers
    )


def attend(
    launch: Launch, grid: tuple[int, ...], tactic: Tactic,
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any
) -> None:  # fmt: skip
    shared, dim = q.shape[2] // k.shape[2], max(LINE.value, next_power_of_2(q.shape[3]))
    tokens = tactic.rows // shared
    keys, values = (_describe(tensor, 1, tactic.depth or tactic.columns, 1, LINE.value) for tensor in (k, v))
    queries, outs = _describe(q, 1, tokens, shared, dim), _describe(out, 1, tokens, shared, 1, dim)
    launch(attention.attention, grid, queries, keys, values, outs, *rest, num_warps=tactic.warps)


def _describe(tensor: Tensor, *block: int) -> Any:
    """For the copy engine (TMA), which reads zeros beyond the tensor's edges, and writes nothing there."""
    layout = gl.NVMMASharedLayout(128, 8 * tensor.itemsize, rank=len(block))
    return TensorDescriptor.from_tensor(tensor, list(block), layout)
