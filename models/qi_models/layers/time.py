"""How a step's time reaches the noisy actions. The times of all steps are known at load."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Affine = tuple[Tensor, Tensor]


def embed_times(times: list[float], width: int, shortest: float, longest: float) -> Tensor:
    periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=torch.float64)
    angles = torch.tensor(times, dtype=torch.float32)[:, None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], 1).float()


def waves(times: Tensor, count: int, span: int) -> tuple[Tensor, Tensor]:
    """Sines and cosines at `count` frequencies, which fall by a factor of 10,000 over `span` of them."""
    angles = times[:, None] * torch.exp(-math.log(10_000) * torch.arange(count) / span)
    return angles.sin(), angles.cos()


def mix_in_times(project: Affine, mix: Affine, times: Tensor) -> Affine:
    """mix([project(actions), time]) as one projection of the actions, with a bias for each time."""
    (matrix, bias), (for_actions, for_time) = project, mix[0].chunk(2, 1)
    return for_actions @ matrix, for_actions @ bias + F.linear(times, for_time, mix[1])
