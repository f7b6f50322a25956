"""Attention as kernels: the attention itself, and a join if its keys are split."""

import math
from dataclasses import replace

from torch import Tensor
from triton import cdiv, next_power_of_2

from qi_kernels.dispatch import Dispatch, hopper
from qi_kernels.gpu import attention
from qi_kernels.gpu.attention import Heads, Reach, Sight
from qi_kernels.tactics import Site


def attend(
    ops: Dispatch,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sight: Sight,
    reach: Reach,
    settled: bool = False,
    epsilon: float = 0,
    gates: Tensor | None = None,
) -> Tensor:
    batch, tokens, count, dim = q.shape
    keys, key_heads = k.shape[1:3]
    shared, kind = count // key_heads, "attention" if sight.log_counts is None else "counted"
    tactic = ops.choose(Site(kind, tokens, dim, keys, batch * key_heads, shared, input_bytes=q.itemsize))
    block = max(16, 1 << dim.bit_length() - 1)
    tail = max(16, next_power_of_2(dim - block)) if dim > block else 0
    masked = sight.starts is not None or keys % tactic.columns != 0
    scale, parts = math.log2(math.e) / math.sqrt(dim), 0 if sight.squares is None else len(sight.squares)
    heads = Heads(
        count, shared, dim, block, tail, q.stride(1), k.stride(1), scale, masked, settled, parts, epsilon
    )
    span = tactic.columns * (cdiv(keys, tactic.columns * tactic.splits) if tactic.stages > 1 else 1)
    splits = cdiv(keys, span)

    partials = ops.empty(batch, tokens, count, splits, dim)
    log_totals = ops.floats(batch, tokens, count, splits) if splits > 1 else None
    grid = (cdiv(tokens * shared, tactic.rows), splits, batch * key_heads)
    rest = (sight, log_totals, *reach, span, heads, replace(tactic, splits=0))
    if tactic.kernel == "portable":
        arguments = (q, k, v, partials, k.stride(0), *rest, ops.gpu.dependent_launch)
        ops.launch(attention.attention, grid, *arguments, num_warps=tactic.warps, num_stages=tactic.stages)
    else:
        hopper().attend(ops.launch, grid, tactic, q, k, v, partials, *rest)
    if log_totals is not None:
        return _join(ops, partials, log_totals, gates, heads)
    return partials.flatten(2) if gates is None else partials.flatten(2) * gates


def _join(ops: Dispatch, partials: Tensor, log_totals: Tensor, gates: Tensor | None, heads: Heads) -> Tensor:
    batch, tokens, count, splits, dim = partials.shape
    out, rows = ops.empty(batch, tokens, count * dim), batch * tokens * count
    block = 1 if rows < 256 else 2 if rows < 1024 else 8
    sizes = (heads, splits, block, ops.gpu.dependent_launch)
    ops.launch(attention.join_splits, (cdiv(rows, block),), partials, log_totals, gates, out, rows, *sizes)
    return out
