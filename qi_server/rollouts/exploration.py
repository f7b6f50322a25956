"""Stochastic sampling for policy gradients: one denoising step of each chunk is a draw from a Gaussian.

That step's mean is linear in the chunk and the velocity, so it is the sampler's usual
`lerp(x, committed, pull) + stride * velocity`, with the draw passed as `committed`, on the usual graphs.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qi_models.errors import RequestError
from qi_models.interface import Floats, Network, TokenNetwork
from qi_models.sampler import Euler
from qi_server.rollouts.lanes import upload

LEAST_NOISE = 1e-4
MOST_NOISE = {"flow_sde": 10, "flow_cps": 1}


@dataclass(frozen=True)
class Exploration:
    """The names and meanings are RLinf's."""

    noise_method: Literal["flow_sde", "flow_cps"] = "flow_sde"
    noise_level: float = 0.5
    ignore_last: bool = False
    """The last step is never the noisy one."""

    def __post_init__(self) -> None:
        if not (most := MOST_NOISE.get(self.noise_method)):
            raise RequestError(f"noise_method: got {self.noise_method!r}, expected flow_sde or flow_cps")
        if not LEAST_NOISE <= self.noise_level <= most:
            raise RequestError(f"noise_level: got {self.noise_level}, expected {LEAST_NOISE} to {most}")

    def coefficients(self, lengths: Floats) -> Floats:
        """For each step, if it is the noisy one: its pull, its stride and its standard deviation."""
        now = lengths[::-1].cumsum()[::-1]
        then = np.append(now[1:], 0)
        # The mean keeps this much less than `then` of the noise that the velocity implies.
        if self.noise_method == "flow_sde":
            variance = self.noise_level**2 * lengths * now / (1 - np.append(then[0], now[1:]))
            pull, deviation = variance / (2 * now), np.sqrt(variance)
        else:
            angle = self.noise_level * math.pi / 2
            pull, deviation = then * (1 - math.cos(angle)), then * math.sin(angle)
        return np.stack([pull, -lengths - pull * (1 - now), deviation])


class Draw(NamedTuple):
    arrays: dict[str, Tensor]
    """The sampler's inputs, for each environment."""
    noisy_step: Tensor
    log_probs: Tensor


def draw(
    exploration: Exploration, network: Network, noise: Tensor, generator: torch.Generator | None
) -> Draw:
    sampler, device = getattr(network, "sampler", None), noise.device
    if type(sampler) is not Euler or sampler.clamps or isinstance(network, TokenNetwork):
        raise RequestError("exploration: it needs plain Euler steps, with no tokens and no trained delay")
    if (choices := sampler.steps - exploration.ignore_last) < 1:
        raise RequestError("ignore_last: the model has only one step")
    lengths = np.array(sampler.lengths)
    table = upload(np.stack([*exploration.coefficients(lengths), -lengths]).astype(np.float32), device)
    step = torch.randint(choices, noise.shape[:1], generator=generator, device=device)
    normal = torch.randn(noise.shape, generator=generator, device=device, dtype=torch.float32)

    pull, stride, deviation = table[:3, step, None, None]
    is_noisy = (torch.arange(sampler.steps, device=device) == step[:, None])[..., None]
    rows = (-1, -1, sampler.shape[0])
    arrays = {
        "pulls": (pull * is_noisy).expand(rows),
        "strides": torch.where(is_noisy, stride, table[3, :, None]).expand(rows),
        # flow_cps adds nothing at the last step.
        "committed": torch.where(deviation > 0, normal * deviation / pull, 0),
    }
    log_probs = -normal.square() / 2 - deviation.log() - math.log(2 * math.pi) / 2
    return Draw(arrays, step, torch.where(deviation > 0, log_probs, 0))
