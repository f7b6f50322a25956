"""Gated DeltaNet as kernels."""

import torch
from torch import Tensor
from triton import cdiv

from qi_kernels.delta import DeltaRule, Memory
from qi_kernels.dispatch import Dispatch
from qi_kernels.gpu import delta
from qi_kernels.tactics import Site


def gated_delta(
    ops: Dispatch, x: Tensor, rule: DeltaRule, memory: Memory | None, lengths: Tensor | None
) -> Tensor:
    (batch, tokens, width), (taps, channels) = x.shape, rule.taps.shape
    heads, keys, values = len(rule.rates), rule.key_dim, len(rule.scale)
    tactic = ops.choose(Site("delta", tokens, values, keys, batch * heads, input_bytes=x.itemsize))
    sizes = delta.DeltaSizes(heads, rule.key_heads, keys, values, taps, channels, width, tactic.rows)
    count, (matrices, recent) = cdiv(tokens, sizes.chunk), memory or (None, None)
    resumes, fixed = memory is not None and lengths is None, (sizes, ops.gpu.dependent_launch)

    # Most of these are at most 1, so fp16 holds them, and more finely than bf16.
    dtype, widths = torch.float16 if x.itemsize == 2 else x.dtype, (keys, keys, keys, values, sizes.chunk)
    tiles = [ops.empty(batch, heads, count * sizes.chunk, columns, dtype=dtype) for columns in widths]
    chunks = delta.Chunks._make([*tiles, ops.floats(batch, heads, count)])
    inputs = (x, recent if resumes else None, lengths, rule.taps, rule.rates, rule.biases)
    ops.launch(delta.prepare, (heads, count, batch), *inputs, chunks, tokens, *fixed, num_warps=tactic.warps)

    out = ops.empty(batch, tokens, heads * values)
    arguments = (x, rule.scale, chunks, matrices, out, tokens, resumes, *fixed)
    ops.launch(delta.walk, (heads, batch), *arguments, num_warps=8, num_stages=tactic.stages)
    if memory:
        memory.note_inputs(x, lengths)
    return out
