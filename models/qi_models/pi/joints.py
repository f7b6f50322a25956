"""Conventions that openpi puts between a robot's joints and the model's."""

import numpy as np

from qi_models.interface import Floats


class Joints:
    def to_model(self, state: Floats) -> Floats:
        return state

    def to_robot(self, actions: Floats) -> Floats:
        return actions

    def from_robot(self, actions: Floats) -> Floats:
        """The inverse of `to_robot`."""
        return actions


class AlohaJoints(Joints):
    """Four joints turn the other way. The grippers report a linear opening and are commanded by angle,
    so the two directions are not inverses."""

    SIGNS = np.array([1.0, -1, -1, 1, 1, 1, 1] * 2)
    GRIPPERS = slice(6, None, 7)
    ARM, HORN = 0.036, 0.022

    def to_model(self, state: Floats) -> Floats:
        state = state * self.SIGNS
        opening = state[self.GRIPPERS] * (0.058 - 0.01844) + 0.01844
        sine = (self.HORN**2 + opening**2 - self.ARM**2) / (2 * self.HORN * opening)
        state[self.GRIPPERS] = (np.arcsin(sine.clip(-1, 1)) - 0.5476) / (1.6296 - 0.5476)
        return state

    def to_robot(self, actions: Floats) -> Floats:
        actions = actions * self.SIGNS
        actions[:, self.GRIPPERS] = (actions[:, self.GRIPPERS] + 0.5476 + 0.6213) / (1.491 + 0.6213)
        return actions

    def from_robot(self, actions: Floats) -> Floats:
        actions = actions * self.SIGNS
        actions[:, self.GRIPPERS] = actions[:, self.GRIPPERS] * (1.491 + 0.6213) - 0.5476 - 0.6213
        return actions


class UnitreeJoints(Joints):
    GRIPPERS = slice(7, None, 8)

    def to_model(self, state: Floats) -> Floats:
        clipped = state.copy()
        clipped[..., self.GRIPPERS] = state[..., self.GRIPPERS].clip(0, 1)
        return clipped

    def to_robot(self, actions: Floats) -> Floats:
        return self.to_model(actions)
