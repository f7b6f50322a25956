"""Rounding to 8 bits, with a scale for each row. It needs no calibration, and clips nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127}
LEAST_PEAK = 1e-20
GROUP = 64
"""Channels that a rotation mixes. Its entries are then 1/8 and -1/8, which every type holds exactly."""


class Coded(NamedTuple):
    """It stands for `codes * scales[..., None]`."""

    codes: Tensor
    scales: Tensor


def hadamard() -> Tensor:
    """Turning weights and inputs alike leaves their product as it is, and spreads an outlier over a group."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / GROUP**0.5


def encode(x: Tensor, code: torch.dtype, rotation: Tensor | None) -> Coded:
    x = x.float()
    if rotation is not None:
        x = (x.unflatten(-1, (-1, GROUP)) @ rotation.float()).flatten(-2)
    scales = x.abs().amax(-1).clamp(min=LEAST_PEAK) * (1 / LARGEST[code])
    x = x * (1 / scales)[..., None]
    return Coded((x if code.is_floating_point else x.round()).to(code), scales)
