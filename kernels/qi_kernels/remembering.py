"""Gated DeltaNet as kernels."""

from itertools import starmap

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
    count, fixed = cdiv(tokens, sizes.chunk), (sizes, ops.gpu.dependent_launch)
    (matrices, recent), resumes = memory or (None, None), memory is not None and lengths is None

    def chunked(its_heads: int, columns: int) -> Tensor:
        """Most of these are at most 1, so fp16 holds them, and more finely than bf16."""
        dtype = torch.float16 if x.itemsize == 2 else x.dtype
        return ops.empty(batch, its_heads, count, sizes.chunk, columns, dtype=dtype)

    shapes = [(rule.key_heads, keys)] * 2 + [(heads, values)] + [(heads, sizes.chunk)] * 2
    chunks = delta.Chunks._make([*starmap(chunked, shapes), ops.floats(batch, heads, count, sizes.chunk)])
    answers, out = chunked(heads, values), ops.empty(batch, tokens, heads * values)
    grid, columns = (heads, count, batch), min(tactic.columns, values)

    inputs = (x, recent if resumes else None, lengths, rule.taps, chunks, tokens, *fixed)
    ops.launch(delta.convolve, (2 * rule.key_heads + heads, count, batch), *inputs, num_warps=8)
    ops.launch(delta.solve, grid, x, lengths, rule.rates, rule.biases, chunks, tokens, *fixed)
    operands = (chunks, matrices, answers, count, resumes, columns, *fixed)
    ops.launch(delta.walk, (values // columns, batch * heads), *operands, num_stages=tactic.stages)
    ops.launch(delta.gate, grid, x, rule.scale, answers, out, tokens, *fixed, num_warps=8)
    if memory:
        memory.note_inputs(x, lengths)
    return out
