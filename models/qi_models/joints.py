"""Conventions that openpi puts between a robot's joints and the model's."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from qi_models.interface import Floats, Ranges
from qi_models.normalize import Values

Conversion = Callable[[Tensor], Tensor]


class Joints:
    def to_model(self, state: Floats) -> Floats:
        return state

    def to_robot(self, actions: Floats) -> Floats:
        return actions

    def from_robot(self, actions: Floats) -> Floats:
        """The inverse of `to_robot`."""
        return actions

    def state_range(self, in_model: Ranges) -> Ranges:
        """In the robot's units."""
        return in_model

    def on(self, device: torch.device) -> tuple[Conversion, Conversion]:
        """`to_model` and `to_robot`, for batches there."""
        return torch.detach, torch.detach


class AlohaJoints(Joints):
    """Four joints turn the other way. The grippers report a linear opening and are commanded by angle,
    so the two directions are not inverses."""

    SIGNS = np.array([1.0, -1, -1, 1, 1, 1, 1] * 2)
    GRIPPERS = slice(6, None, 7)
    ARM, HORN = 0.036, 0.022
    CLOSED, OPEN = 0.01844, 0.058
    CLOSED_COMMAND, OPEN_COMMAND = -0.6213, 1.491
    ZERO, STATE_SPAN, ACTION_SPAN = 0.5476, 1.6296 - 0.5476, 1.0
    """A gripper's angle is ZERO + SPAN * the model's value."""

    def __init__(self) -> None:
        travel = self.OPEN_COMMAND - self.CLOSED_COMMAND
        self._scale, self._offset = self.SIGNS.copy(), np.zeros_like(self.SIGNS)
        self._scale[self.GRIPPERS] = self.ACTION_SPAN / travel
        self._offset[self.GRIPPERS] = (self.ZERO - self.CLOSED_COMMAND) / travel

    def to_model(self, state: Floats) -> Floats:
        state = state * self.SIGNS
        # For two numbers, Python's arithmetic is quicker than numpy's.
        state[self.GRIPPERS] = [self._angle(gripper) for gripper in state[self.GRIPPERS].tolist()]
        return state

    def to_robot(self, actions: Floats) -> Floats:
        return actions * self._scale + self._offset

    def from_robot(self, actions: Floats) -> Floats:
        return (actions - self._offset) / self._scale

    def state_range(self, in_model: Ranges) -> Ranges:
        if not in_model:
            return ()
        ends = np.array(in_model).T * self.SIGNS
        angle = (ends[:, self.GRIPPERS] * self.STATE_SPAN + self.ZERO).clip(-np.pi / 2, np.pi / 2)
        opening = self.HORN * np.sin(angle) + np.sqrt(self.ARM**2 - (self.HORN * np.cos(angle)) ** 2)
        ends[:, self.GRIPPERS] = (opening - self.CLOSED) / (self.OPEN - self.CLOSED)
        return tuple(zip(ends.min(0).tolist(), ends.max(0).tolist(), strict=True))

    def on(self, device: torch.device) -> tuple[Conversion, Conversion]:
        signs, scale, offset = (
            torch.tensor(a, device=device) for a in (self.SIGNS, self._scale, self._offset)
        )

        def to_model(states: Tensor) -> Tensor:
            states = states * signs
            opening = states[:, self.GRIPPERS] * (self.OPEN - self.CLOSED) + self.CLOSED
            sine = (self.HORN**2 + opening**2 - self.ARM**2) / (2 * self.HORN * opening)
            states[:, self.GRIPPERS] = (sine.clamp(-1, 1).asin() - self.ZERO) / self.STATE_SPAN
            return states

        return to_model, lambda actions: actions * scale + offset

    def _angle(self, gripper: float) -> float:
        opening = gripper * (self.OPEN - self.CLOSED) + self.CLOSED
        sine = (self.HORN**2 + opening**2 - self.ARM**2) / (2 * self.HORN * opening) if opening else -1
        return (math.asin(min(max(sine, -1), 1)) - self.ZERO) / self.STATE_SPAN


class LegacyAlohaJoints(AlohaJoints):
    """LeRobot 0.3's `adapt_to_pi_aloha`."""

    ZERO, STATE_SPAN, ACTION_SPAN = 0.4, 1.1, 1.1


class UnitreeJoints(Joints):
    GRIPPERS = slice(7, None, 8)

    def to_model(self, state: Floats) -> Floats:
        return self._clip(state.copy())

    def to_robot(self, actions: Floats) -> Floats:
        return self.to_model(actions)

    def on(self, device: torch.device) -> tuple[Conversion, Conversion]:
        return (lambda values: self._clip(values.clone()),) * 2

    def _clip(self, values: Values) -> Values:
        values[..., self.GRIPPERS] = values[..., self.GRIPPERS].clip(0, 1)
        return values
