"""A projection as kernels: perhaps one that rounds its inputs to 8 bits, the product, and perhaps a join."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qi_kernels.candidates import FEW_ROWS
from qi_kernels.dispatch import Dispatch, hopper
from qi_kernels.eight_bit import GROUP
from qi_kernels.gpu import joins, matmul
from qi_kernels.gpu.epilogue import Buffers, Counts, Product
from qi_kernels.ops import Picked, Stream, Vector, Weight
from qi_kernels.tactics import Site, Tactic

STREAM_KINDS = ("normed", "centered")
SHORTEST_CODED_ROW = 16 * GROUP
"""The rotation is a product on the tensor cores, which take no fewer groups."""


def project(
    ops: Dispatch, kind: str, x: Tensor | Stream, weight: Weight, buffers: Buffers,
    offset: int = 0, **traits: Any,
) -> Buffers:  # fmt: skip
    """`traits` are those of a `Product`."""
    (width, depth), stream = weight.matrix.shape, x if isinstance(x, Stream) else Stream(x, x)
    inputs, squares = stream.scaled.reshape(-1, depth), stream.squares
    counts = Counts(len(inputs), stream.scaled.shape[1], offset, 0 if squares is None else len(squares))
    product = Product(kind, width, depth, max(16, next_power_of_2(counts.parts)), stream.epsilon, **traits)
    if weight.codes_inputs:
        inputs, squares = stream.coded or _encode(ops, Buffers(inputs, squares=squares), counts, product)
        counts, product = counts._replace(parts=1), replace(product, max_parts=16, coded=True)
    buffers = with_vectors(buffers, bias=weight.bias)._replace(weight_scales=weight.scales, squares=squares)

    needs_join = kind in STREAM_KINDS or buffers.head_scales is not None
    site = Site("partial" if needs_join else kind, counts.rows, width, depth)
    tactic = ops.choose(site._replace(weight_bytes=weight.matrix.itemsize, input_bytes=inputs.itemsize))
    if tactic.kernel == "cublas":
        whole = torch.mm(inputs, weight.matrix.T, out=ops.empty(counts.rows, width))
        return join(ops, whole[None], buffers, counts, product)
    if tactic.splits == 1 and not needs_join:
        return _multiply(ops, inputs, weight.matrix, buffers, counts, product, tactic)
    partials = Buffers(ops.empty(tactic.splits, counts.rows, width))
    _multiply(ops, inputs, weight.matrix, partials, counts, Product("partial", width, depth), tactic)
    return join(ops, partials.out, buffers, counts, product)


def join(ops: Dispatch, partials: Tensor, buffers: Buffers, counts: Counts, product: Product) -> Buffers:
    """`partials` is [splits, rows, width]."""
    rest = (*counts, product, len(partials))
    if product.kind in STREAM_KINDS:
        _launch_rows(ops, joins.join_stream, (counts.rows,), product.width, partials, buffers, rest)
    elif product.kind == "heads":
        size = product.cached // 2
        _launch_rows(
            ops, joins.join_heads, (counts.rows, product.width // size), size, partials, buffers, rest
        )
    else:
        rows, columns, warps = (1, 256, 2) if counts.rows <= FEW_ROWS else (4, 512, 4)
        if buffers.head_scales is not None:
            rows, columns = rows * columns // product.head_dim, product.head_dim
        grid = (cdiv(counts.rows, rows), cdiv(product.width, columns))
        buffers = _with_squares(ops, buffers, grid[1], counts)
        sizes = (rows, columns, ops.gpu.dependent_launch)
        ops.launch(joins.join, grid, partials, buffers, *rest, *sizes, num_warps=warps)
    return buffers


def with_vectors(buffers: Buffers, **vectors: Vector | None) -> Buffers:
    picked = {name: vector for name, vector in vectors.items() if isinstance(vector, Picked)}
    tables = {name: vector.table for name, vector in picked.items()}
    picks = next((vector.rows for vector in picked.values()), buffers.picks)
    plain: dict[str, Any] = {**vectors, **tables}
    buffers = buffers._replace(**plain, picks=picks)
    for vector in (buffers.bias, buffers.gate, buffers.scale):
        assert vector is None or (vector.is_contiguous() and vector.ndim == (1 if picks is None else 2))
    return buffers


def with_codes(ops: Dispatch, buffers: Buffers) -> Buffers:
    """With room for `out` in 8 bits."""
    rows, width = buffers.out.flatten(0, -2).shape
    codes = ops.empty(rows, width, dtype=ops.code)
    return buffers._replace(out_codes=codes, out_scales=ops.floats(rows), rotation=ops.rotation)


def _encode(ops: Dispatch, inputs: Buffers, counts: Counts, product: Product) -> tuple[Any, Any]:
    buffers, norm = with_codes(ops, inputs), Product("", 0, product.depth, product.max_parts, product.epsilon)
    _launch_rows(ops, joins.encode, (counts.rows,), product.depth, inputs.out, buffers, (*counts, norm))
    return buffers.out_codes, buffers.out_scales


def _multiply(
    ops: Dispatch, x: Tensor, w: Tensor, buffers: Buffers, counts: Counts, product: Product, tactic: Tactic
) -> Buffers:
    grid = (cdiv(counts.rows, tactic.rows + tactic.tail), cdiv(product.width, tactic.columns), tactic.splits)
    buffers = _with_squares(ops, buffers, grid[1], counts)
    if tactic.kernel == "portable":
        arguments = (x, w, buffers, *counts, product, tactic, ops.gpu.dependent_launch)
        ops.launch(matmul.matmul, grid, *arguments, num_warps=tactic.warps, num_stages=tactic.stages)
    else:
        hopper().matmul(ops.launch, grid, ops.gpu.sms, x, w, buffers, counts, product, tactic)
    return buffers


def _launch_rows(
    ops: Dispatch, kernel: Any, grid: tuple[int, ...], width: int, source: Tensor, buffers: Buffers, rest: Any
) -> None:
    columns = max(next_power_of_2(width), 0 if buffers.rotation is None else SHORTEST_CODED_ROW)
    blocks = math.prod(grid)
    warps = ops.choose(Site("rows", blocks, columns, source.numel() // (blocks * width))).warps
    ops.launch(kernel, grid, source, buffers, *rest, columns, ops.gpu.dependent_launch, num_warps=warps)


def _with_squares(ops: Dispatch, buffers: Buffers, parts: int, counts: Counts) -> Buffers:
    if buffers.out_values is None:
        return buffers
    return buffers._replace(out_squares=ops.floats(parts, counts.rows))
