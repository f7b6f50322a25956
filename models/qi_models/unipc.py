"""UniPC of second order (B(h) = e^h - 1) for flow matching, on the schedule of Wan and Cosmos.

Its predictor and corrector are linear. So each step's input is a fixed mix of the noise and of the clean
samples estimated so far, and the last estimate is the result.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_models.sampler import Arrays, Prefix

TRAINING_STEPS = 1000


@dataclass(frozen=True)
class UniPC:
    """Steps from noise, at a time just under 1, to time 0."""

    steps: int
    shape: tuple[int, int]
    """Of the actions."""
    shift: float

    @cached_property
    def times(self) -> list[float]:
        even = np.linspace(float(np.float32(1 - 1 / TRAINING_STEPS)), 0, self.steps, endpoint=False)
        return [self.shift * time / (1 + (self.shift - 1) * time) for time in even.tolist()]

    @property
    def timesteps(self) -> list[int]:
        """The times as a network is told them."""
        return [int(time * TRAINING_STEPS) for time in self.times]

    @cached_property
    def factors(self) -> list[list[float]]:
        """For what follows each step: the factors of the noise, and of each estimate so far."""
        terms, times = np.eye(self.steps + 1), self.times
        corrected, estimates = terms[0], terms[1:]
        log_ratios = [math.log((1 - time) / time) for time in times]
        mixes = []
        for step in range(self.steps - 1):
            length, alpha = log_ratios[step + 1] - log_ratios[step], 1 - times[step + 1]
            growth = math.expm1(-length)
            first_order = times[step + 1] / times[step] * corrected - alpha * growth * estimates[step]
            slope, weights = np.zeros(len(terms)), np.array([0, 0.5])
            if step:
                back = (log_ratios[step - 1] - log_ratios[step]) / length
                slope, phi = (estimates[step - 1] - estimates[step]) / back, -growth / length - 1
                moments = np.array([phi, -2 * phi / length - 1]) / growth
                weights = np.linalg.solve(np.array([[1, 1], [back, 1]]), moments)
            mixes.append(first_order - alpha * growth * slope / 2)
            corrected = first_order - alpha * growth * (
                weights @ [slope, estimates[step + 1] - estimates[step]]
            )
        return [mix[: step + 2].tolist() for step, mix in enumerate([*mixes, estimates[-1]])]

    @property
    def buffers(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        shapes = {"noise": (1, *self.shape)} | {name: array.shape for name, array in self.unguided.items()}
        return {name: (shape, torch.float32) for name, shape in shapes.items()}

    @cached_property
    def unguided(self) -> Arrays:
        """The arrays of a call that continues nothing."""
        arrays: dict[str, NDArray[np.float32]] = {
            "committed": np.zeros((1, *self.shape), np.float32),
            "pulls": np.zeros((1, self.steps, self.shape[0], 1), np.float32),
        }
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def continuing(self, prefix: Prefix) -> Arrays:
        """The arrays of a call that continues `prefix`, whose actions are in the model's units.

        Guidance moves each estimate toward the committed actions, and never past them: the solver would
        extrapolate an overshoot. A row that is held in full goes straight from its noise to its action.
        """
        arrays, rows = {name: array.copy() for name, array in self.unguided.items()}, len(prefix.actions)
        arrays["committed"][0, :rows] = prefix.actions
        gains = np.minimum(1, prefix.max_guidance * np.array(self.times))
        arrays["pulls"][0, :, :rows, 0] = np.outer(gains, prefix.weights())
        return arrays


class Descent:
    """One sample on its way from noise, in fp32."""

    def __init__(self, sampler: UniPC, noise: Tensor) -> None:
        self.sample, self._sampler, self._terms = noise, sampler, [noise]

    def advance(self, velocity: Tensor, held: tuple[Tensor, Tensor] | None = None) -> None:
        """`held` is the sampler's `committed` and `pulls`."""
        step = len(self._terms) - 1
        estimate = self.sample.add(velocity, alpha=-self._sampler.times[step])
        self._terms.append(estimate.lerp(held[0], held[1][:, step]) if held else estimate)
        first, *others = self._sampler.factors[step]
        self.sample = self._terms[0] * first
        for term, factor in zip(self._terms[1:], others, strict=True):
            self.sample.add_(term, alpha=factor)
