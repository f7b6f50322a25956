"""Holds a tuned operation to its fp32 reference, with every candidate: on a GPU, or in the interpreter."""

import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.ops import Ops

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ORIN = Gpu("Orin", 87, 16, 163 * 1024)
# A few roundings of each type. The interpreter cannot do bf16.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5}
gpu = pytest.mark.gpu


def draw(seed, *shape, spread=1.0):
    """Values that bf16 holds exactly, so that both sides start from the same numbers."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread
    return values.bfloat16().float().to(DEVICE)


def check(tuned, operation):
    expected = operation(Ops(DEVICE, torch.float32, tuned.code))
    tuned.visited.clear()
    operation(tuned)
    others = [(site, tactic) for site in tuned.visited for tactic in tuned.candidates(site)[1:]]
    for tactics in [{}, *({site: tactic} for site, tactic in others)]:
        tuned.tactics = tactics
        # Memory that the allocator hands out next holds NaN, so an element that is never written shows.
        poison = [torch.full_like(tensor, torch.nan) for tensor in expected * 4]
        del poison
        for got, wanted in zip(operation(tuned), expected, strict=True):
            assert got.shape == wanted.shape
            assert (got.float() - wanted).norm() / wanted.norm() < TOLERANCES[tuned.dtype], tactics


def normed(ops, batch, tokens, width):
    # Rows of very different sizes, so that a wrong row's norm shows.
    return ops.norm(
        draw(1, batch, tokens, width) * 2.0 ** (draw(2, batch, tokens, 1) * 2).round(),
        1 + draw(3, width, spread=0.2),
        epsilon=0.01,
    )


def weight(ops, width, depth, bias_shape=(), paired=0):
    return ops.pack(draw(4, width, depth, spread=depth**-0.5), draw(5, *bias_shape, width), paired=paired)


def normed_values(stream):
    if stream.squares is None:
        return stream.scaled
    factors = (stream.squares.sum(0) / stream.values.shape[-1] + stream.epsilon).rsqrt()
    return stream.scaled * factors.view(*stream.values.shape[:2], 1)
