"""The large products on oneDNN, which torch brings. On AMD's cores it is twice as fast as torch's default."""

import math
from dataclasses import replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import ACTIVATIONS, NORM_EPSILON, Activation, Ops, Picked, Span, Stream, Vector, Weight

SMALLEST_PACKED, SMALLEST_HEAD, FEWEST_TOKENS = 256, 64, 512
"""Below these, the reference operations serve."""
FUSED: dict[Activation, tuple[str, str]] = {
    "none": ("none", ""),
    "gelu": ("gelu", "tanh"),
    "exact_gelu": ("gelu", "none"),
    "silu": ("swish", ""),
    "relu": ("relu", ""),
    "sigmoid": ("sigmoid", ""),
}


class CpuOps(Ops):
    @staticmethod
    def runs(dtype: torch.dtype) -> bool:
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            return False
        return dtype == torch.float32 or (
            dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )

    def narrow(self, weight: Weight, codes_inputs: bool) -> Weight:
        if self.code or min(weight.matrix.shape) < SMALLEST_PACKED:
            return super().narrow(weight, codes_inputs)
        return replace(weight, matrix=torch.ops.mkldnn._reorder_linear_weight(weight.matrix, None))

    def norm(self, values: Tensor, scale: Vector, epsilon: float = NORM_EPSILON) -> Stream:
        """With one new tensor, not three: fresh pages cost more than the arithmetic."""
        if isinstance(scale, Picked):
            return super().norm(values, scale, epsilon)
        normed = values.to(torch.float32, copy=True)
        squares = torch.linalg.vector_norm(normed, dim=-1, keepdim=True).square_()
        normed.mul_(squares.div_(len(scale)).add_(epsilon).rsqrt_()).mul_(scale)
        return Stream(values.to(self.dtype), normed.to(self.dtype))

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        if not weight.matrix.is_mkldnn:
            return super().linear(x, weight, activation)
        inputs, bias = x.scaled if isinstance(x, Stream) else x, weight.bias
        if isinstance(bias, Picked):
            y = _product(inputs, weight.matrix).float() + bias.table[bias.rows]
            return ACTIVATIONS[activation](y).to(self.dtype)
        return _product(inputs, weight.matrix, bias, activation)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Span | None = None,
        lead: int = 0,
        causal: Span | None = None,
    ) -> Tensor:
        tokens, dim = q.shape[1], q.shape[3]
        if seen is None and q.shape == k.shape and tokens >= FEWEST_TOKENS:
            return _attend_by_head(q / math.sqrt(dim), k, v)
        if seen is None or lead or len(q) > 1 or dim < SMALLEST_HEAD:
            return super().attend(q, k, v, seen, lead, causal)
        # The host knows the lengths, so keys can be cut off. Heads that share a key head are rows of one.
        end, mask, shared = int(seen.starts) + seen.offset, None, q.shape[2] // k.shape[2]
        if causal is not None:
            limits = (torch.arange(tokens) + int(causal.starts) + causal.offset + 1).clamp(min=end)
            end = int(limits[-1])
            mask = torch.arange(end) < limits.repeat_interleave(shared)[:, None]
        rows = q.unflatten(2, (-1, shared)).transpose(1, 2).flatten(2, 3)
        k, v = (t[:, :end].transpose(1, 2) for t in (k, v))
        mixed = F.scaled_dot_product_attention(rows, k, v, mask)
        return mixed.unflatten(2, (tokens, shared)).transpose(1, 2).flatten(2)


def _attend_by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A head at a time, so that its scores stay in the cache."""
    mixed = torch.empty_like(q, memory_format=torch.contiguous_format)
    for request, head in product(range(len(q)), range(q.shape[2])):
        query, key, value = (part[request, :, head] for part in (q, k, v))
        scores = _product(query.contiguous(), key.contiguous())
        mixed[request, :, head] = _product(torch.softmax(scores, 1, out=scores), value.contiguous().T)
    return mixed.flatten(2)


def _product(
    x: Tensor, matrix: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    name, algorithm = FUSED[activation]
    return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, name, [], algorithm)
