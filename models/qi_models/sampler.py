"""Flow matching: the step schedule and the integration, for every flow model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Euler:
    """Equal steps from noise at time 1 to actions at time 0."""

    steps: int

    @property
    def times(self) -> list[float]:
        return [1 - step / self.steps for step in range(self.steps)]

    def sample(self, velocity: Callable[[Tensor, int], Tensor], noise: Tensor) -> Tensor:
        actions = noise
        for step in range(self.steps):
            actions = torch.add(actions, velocity(actions, step), alpha=-1 / self.steps)
        return actions
