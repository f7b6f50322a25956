"""A processor's arithmetic on states and actions, for a batch that stays on its device."""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from qi_models.joints import Joints
from qi_models.normalize import Normalizer


class Units:
    def __init__(
        self,
        device: torch.device,
        state: Normalizer,
        actions: Normalizer,
        joints: Joints,
        relative: Sequence[int] = (),
        flipped: Sequence[int] = (),
        state_limit: float = math.inf,
        spells_state: bool = False,
    ) -> None:
        """`flipped` actions go from 0 to 1 in training, and from 1 to -1 on the robot."""
        self._state, self._actions, self._limit = state.on(device), actions.on(device), state_limit
        self._to_model, self._to_robot = joints.on(device)
        self._relative, self._flipped = (torch.tensor(each, device=device) for each in (relative, flipped))
        self.spells_state = spells_state
        """Whether the prompt holds the state, which only the host can turn into tokens."""

    def encode(self, states: Tensor) -> Tensor:
        """From float64, in the robot's units, to the network's `state`."""
        return self._state.normalize(self._to_model(states)).clamp(-self._limit, self._limit)

    def decode(self, outputs: Tensor, states: Tensor) -> Tensor:
        """As `Processor.decode`."""
        actions = self._actions.restore(outputs[..., : len(self._actions.origin)]).double()
        if len(self._relative):
            actions[..., self._relative] += self._to_model(states)[:, None, self._relative]
        if len(self._flipped):
            actions[..., self._flipped] = 1 - 2 * actions[..., self._flipped]
        return self._to_robot(actions)


@runtime_checkable
class HasUnits(Protocol):
    """A processor whose state reaches the network only as the array `state`, or in the prompt."""

    def units(self, device: torch.device) -> Units: ...
