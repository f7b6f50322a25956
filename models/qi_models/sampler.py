"""Flow matching for every flow model: the step schedule, the integration, chunking and the shortcuts.

Every step is `x <- lerp(x, committed, pull) + stride * velocity`, with a pull and a stride for each row.
Plain Euler steps, guidance and clamping differ only in those numbers, so one graph runs all three.
A warm start begins halfway, from a guess mixed with noise. Its steps have other times, and so a graph of
their own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Ops, Stream, Vector
from qi_models.errors import LoadError

Schedule = Literal["linear", "exp", "ones", "zeros"]
Arrays = dict[str, NDArray[Any]]
Moment = int | Tensor
"""An index into `Euler.times`: one for all rows, or [batch, rows]."""
Velocity = Callable[[Tensor, int, Moment], Tensor]
"""Takes the noisy actions in the model's precision, the step's number and its moment, which is its time."""
WARM = "warm"
"""Among a network's inputs, this name asks for the steps of a warm start."""
WARM_TIME = 0.5
PUBLISHED_STEPS, PUBLISHED_REUSE = 10, (1, 3, 5, 7)


class Traced(dict[str, Tensor]):
    """A network's inputs, beside which the sampler leaves the chunk after each step."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(inputs)
        self.path: list[Tensor] = []


class Prefix(NamedTuple):
    """Actions that the robot is already committed to. Row 0 stands at the observation's time."""

    actions: NDArray[np.floating[Any]]
    delay: int
    """This many are played before the new chunk arrives. There are at least as many rows."""
    schedule: Schedule
    max_guidance: float
    noise: NDArray[np.floating[Any]] | None = None
    """With it, the call starts warm, from `actions`."""
    guessed: int = 0
    """So many of the last rows are only there for that, and hold nothing."""

    def weights(self) -> NDArray[np.float64]:
        """How firmly each row is held."""
        fading = len(self.actions) - self.guessed - self.delay
        ramp = np.arange(fading, 0, -1) / (fading + 1)
        if self.schedule == "exp":
            ramp *= np.expm1(ramp) / np.expm1(1)
        elif self.schedule != "linear":
            ramp[:] = self.schedule == "ones"
        return np.concatenate([np.ones(self.delay), ramp, np.zeros(self.guessed)])


@dataclass(frozen=True)
class Euler:
    """Steps from noise, at time 1, to actions at time 0."""

    steps: int
    shape: tuple[int, int]
    clamps: bool = False
    """The model was trained to read committed actions, clean and at time 0, so it needs no guidance."""
    shift: float = 1
    """At 1 the steps are equal. Above, they start short and end long."""
    reused: tuple[int, ...] = ()
    """The steps that a `StepCache` stands in for."""
    start: float = 1

    @property
    def times(self) -> list[float]:
        """Every time at which a network may be asked: each step's, 0 if it clamps, each warm step's."""
        return [*self._step_times, *[0.0] * self.clamps, *self._warm._step_times]

    @cached_property
    def lengths(self) -> list[float]:
        return [start - end for start, end in pairwise([*self._step_times, 0])]

    @property
    def buffers(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {"noise": ((1, *self.shape), torch.float32)} | {
            name: (array.shape, torch.tensor(array).dtype) for name, array in self.unguided.items()
        }

    @cached_property
    def unguided(self) -> Arrays:
        """The arrays of a call that continues nothing."""
        rows = (self.steps, 1, self.shape[0])
        arrays: Arrays = {
            "committed": np.zeros((1, *self.shape), np.float32),
            "pulls": np.zeros((*rows, 1), np.float32),
            "strides": -np.array(self.lengths, np.float32).repeat(self.shape[0]).reshape(*rows, 1),
        }
        if self.clamps:
            arrays["moments"] = np.array(self._moments, np.int32).repeat(self.shape[0]).reshape(rows)
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def continuing(self, prefix: Prefix) -> Arrays:
        """The arrays of a call that continues `prefix`, whose actions are in the model's units."""
        schedule = self if prefix.noise is None else self._warm
        arrays = {name: array.copy() for name, array in schedule.unguided.items()}
        rows, width = prefix.actions.shape
        arrays["committed"][0, :rows, :width] = prefix.actions
        if prefix.noise is not None:
            arrays["noise"] = WARM_TIME * prefix.noise + (1 - WARM_TIME) * arrays["committed"][0]
        if self.clamps:
            for name, value in (("pulls", 1), ("strides", 0), ("moments", self.steps)):
                arrays[name][:, 0, : prefix.delay] = value
            return arrays
        # LeRobot's guidance, v -= gain * weight * (committed - (x - t * v)), multiplied out.
        times, gains = schedule._gains
        # The largest gain counts for a step of average length, so that a long one does not overshoot.
        pulls = np.minimum(gains, prefix.max_guidance / self.steps) * prefix.weights()
        arrays["pulls"][:, 0, :rows, 0] = pulls
        arrays["strides"][:, 0, :rows, 0] += pulls * times
        return arrays

    def sample(
        self, ops: Ops, velocity: Velocity, inputs: Mapping[str, Tensor], steps: int | None = None
    ) -> Tensor:
        """`inputs` holds the `buffers`. With `steps`, it stops early, though not before a reused step."""
        steps = steps and max(steps, 1 + min(self.reused, default=0))
        actions, committed = inputs["noise"], inputs["committed"]
        pulls, strides = self._by_step(inputs["pulls"]), self._by_step(inputs["strides"])
        moments = self._by_step(inputs["moments"]) if self.clamps else None
        if self.clamps:
            actions = actions.lerp(committed, pulls[0])
        rounded, times = actions.to(ops.dtype), self.times
        for step, moment in enumerate((self._warm if WARM in inputs else self)._moments[:steps]):
            output = velocity(rounded, step, moment if moments is None else moments[step])
            actions, moved = self.set_out(actions, output, times[moment], inputs)
            actions, rounded = ops.flow_step(actions, moved, committed, pulls[step], strides[step])
            if isinstance(inputs, Traced):
                inputs.path.append(actions)
        return actions

    def set_out(
        self, actions: Tensor, output: Tensor, time: float, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From where a step starts, and at what velocity, given the network's output."""
        return actions, output

    def _by_step(self, joined: Tensor) -> Tensor:
        """From the requests' arrays, one after another, to [steps, batch, ...]."""
        return joined.view(-1, self.steps, *joined.shape[2:]).transpose(0, 1).contiguous()

    @cached_property
    def _warm(self) -> "Euler":
        return replace(self, start=WARM_TIME)

    @property
    def _moments(self) -> range:
        first = 0 if self.start == 1 else self.steps + self.clamps
        return range(first, first + self.steps)

    @property
    def _step_times(self) -> list[float]:
        first = self.start / (self.shift * (1 - self.start) + self.start)  # What the shift turns into it.
        even = (first * (1 - step / self.steps) for step in range(self.steps))
        return [self.shift * time / (1 + (self.shift - 1) * time) for time in even]

    @cached_property
    def _gains(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each step's time, and its gain times its length."""
        times, lengths = np.array(self._step_times)[:, None], np.array(self.lengths)[:, None]
        with np.errstate(divide="ignore"):
            return times, lengths * (times**2 + (1 - times) ** 2) / (times * (1 - times))


class StepCache:
    """The DiT cache of one call: a reused step skips the blocks, and adds what they last added."""

    def __init__(self, ops: Ops, sampler: Euler, epsilon: float = NORM_EPSILON) -> None:
        self._ops, self._reused, self._rows = ops, sampler.reused, sampler.shape[0]
        self._epsilon = epsilon

    def run(
        self, step: int, stream: Stream, blocks: Callable[[Stream], Stream], final_scale: Vector
    ) -> Stream:
        """The actions are the last rows of `stream`. The blocks end in a norm under `final_scale`."""
        if step in self._reused:
            return self._ops.norm(stream.values + self._residual, final_scale, self._epsilon)
        result = blocks(stream)
        if step + 1 in self._reused:
            self._residual: Tensor = (result.values - stream.values)[:, -self._rows :]
        return result


def reused_steps(dit_cache: bool | Sequence[int], steps: int) -> tuple[int, ...]:
    if dit_cache is True:
        if steps != PUBLISHED_STEPS:
            raise LoadError(
                f"dit_cache: its default schedule is for {PUBLISHED_STEPS} steps, not {steps}; "
                "list the steps to reuse in the config"
            )
        return PUBLISHED_REUSE
    if wrong := [step for step in dit_cache or () if not 0 < step < steps]:
        raise LoadError(
            f"dit_cache: step {wrong[0]} cannot be reused; of 0 to {steps - 1}, the first must run"
        )
    return tuple(sorted({*(dit_cache or ())}))
