"""Gated DeltaNet's operands, and its plain torch reference.

Each head keeps a matrix from keys to values. At every token the matrix fades, moves its answer to that
token's key toward that token's value, and then answers the query.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
EPSILON = 1e-6


class DeltaRule(NamedTuple):
    """A layer's small weights, contiguous and in fp32."""

    taps: Tensor
    """[taps, channels] of the convolution over queries, keys and values, the oldest first."""
    rates: Tensor
    """[heads]. A token fades the matrix by exp(-rate * softplus(its own number + bias))."""
    biases: Tensor
    scale: Tensor
    """[value_dim], of the norm of each head's output."""
    key_heads: int

    @property
    def key_dim(self) -> int:
        return (self.taps.shape[1] - len(self.rates) * len(self.scale)) // (2 * self.key_heads)


class Memory(NamedTuple):
    """What a layer keeps from one token to the next. Both are contiguous."""

    matrices: Tensor
    """[batch, heads, key_dim, value_dim], in fp32."""
    recent: Tensor
    """[batch, taps - 1, channels], the convolution's last inputs."""

    def note_inputs(self, x: Tensor, lengths: Tensor | None) -> None:
        kept, channels = self.recent.shape[1:]
        if lengths is None:
            self.recent.copy_(torch.cat([self.recent, x[..., :channels]], 1)[:, -kept:])
        else:
            rows = lengths[:, None, None] + torch.arange(-kept, 0, device=x.device)[:, None]
            self.recent.copy_(x[..., :channels].take_along_dim(rows.clamp(min=0), 1) * (rows >= 0))


def gated_delta(x: Tensor, rule: DeltaRule, memory: Memory | None, lengths: Tensor | None) -> Tensor:
    (batch, tokens, _), (taps, channels) = x.shape, rule.taps.shape
    heads, keys, width = len(rule.rates), rule.key_heads * rule.key_dim, len(rule.rates) * len(rule.scale)
    parts = x[..., : channels + width + 2 * heads].float().split([channels, width, heads, heads], 2)
    inputs, gates, strengths, fades = parts
    strengths, fades = strengths.sigmoid(), -rule.rates * F.softplus(fades + rule.biases)
    if memory and lengths is None:
        matrices, inputs = memory.matrices, torch.cat([memory.recent.float(), inputs], 1)
    else:
        matrices = inputs.new_zeros(batch, heads, rule.key_dim, len(rule.scale))
        inputs = F.pad(inputs, (0, 0, taps - 1, 0))
    if lengths is not None:
        is_real = (torch.arange(tokens, device=x.device) < lengths[:, None])[..., None]
        strengths, fades = strengths * is_real, fades * is_real

    mixed = F.silu(F.conv1d(inputs.mT, rule.taps.T[:, None], groups=channels).mT)
    q, k, v = mixed.split([keys, keys, width], 2)
    q, k = (_unit(part.unflatten(2, (rule.key_heads, -1)), heads) for part in (q, k))
    operands = (
        q * rule.key_dim**-0.5,
        k,
        v.unflatten(2, (heads, -1)),
        strengths[..., None],
        fades[..., None],
    )
    answers = []
    for chunk in zip(*(operand.transpose(1, 2).split(CHUNK, 2) for operand in operands), strict=True):
        answer, matrices = _read_chunk(matrices, *chunk)
        answers.append(answer)

    if memory:
        memory.note_inputs(x, lengths)
        memory.matrices.copy_(matrices)
    normed = F.rms_norm(torch.cat(answers, 2), rule.scale.shape, rule.scale, EPSILON)
    return (normed.transpose(1, 2).flatten(2) * F.silu(gates)).to(x.dtype)


def _unit(vectors: Tensor, heads: int) -> Tensor:
    units = vectors * (vectors.square().sum(3, keepdim=True) + EPSILON).rsqrt()
    return units.repeat_interleave(heads // vectors.shape[2], 2)


def _read_chunk(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, fades: Tensor
) -> tuple[Tensor, Tensor]:
    """All of a chunk's corrections at once: each depends on those before it, through a triangular system."""
    faded = fades.cumsum(2)
    kept, last = (faded - faded.mT).clamp(max=0).exp().tril(), faded[:, :, -1:]
    errors = strengths * (v - faded.exp() * k @ matrices)
    overlaps = strengths * (k @ k.mT) * kept
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    answers = faded.exp() * q @ matrices + (q @ k.mT * kept) @ corrections
    return answers, last.exp() * matrices + ((last - faded).exp() * k).mT @ corrections
