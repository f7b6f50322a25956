"""The car's own motion and its command, as the planner reads them."""

from typing import NamedTuple

import numpy as np

from qi_models.errors import RequestError
from qi_models.interface import Floats

COMMANDS = ("go straight", "turn left", "turn right")
STATUS_PLACES = (1, 0, 2)
"""The ego status lists the commands as left, straight, right and unknown."""
TICKS = range(-15, 1)
SERIES = ("x", "y", "heading", "vx", "vy", "ax", "ay")
STATE_NAMES = (*(f"{series}{tick}" for series in SERIES for tick in TICKS), "vx", "vy", "ax", "ay")
ACTION_NAMES = ("x", "y", "heading")
FARTHEST = 199.9999
"""Metres from the present pose, 1.5 s before. It bounds the digits in the prompt."""


class Ego(NamedTuple):
    """The first three have a row for each tick, the present one last."""

    poses: Floats
    velocities: Floats
    accelerations: Floats
    present: Floats

    @classmethod
    def of(cls, state: Floats) -> "Ego":
        """`state` is in the order of `STATE_NAMES`."""
        poses, velocities, accelerations = np.split(state[:-4].reshape(len(SERIES), -1).T, [3, 5], 1)
        poses = _seen_from_last(poses)
        if (farthest := np.abs(poses).max()) > FARTHEST:
            raise RequestError(
                f"the history of poses: one is {farthest:.4g} from the last, expected metres and radians"
            )
        return cls(poses, velocities, accelerations, state[-4:])

    def for_planner(self, command: int, scale: Floats) -> Floats:
        """The inputs of the `EGO_READERS`, joined. The poses start from the oldest, without turning."""
        poses, chosen = wrapped(self.poses[1:] - self.poses[0]) / scale, np.eye(3)[command]
        parts = poses, chosen, self.velocities, self.accelerations, chosen, self.present
        return np.concatenate([*map(np.ravel, parts), np.eye(4)[STATUS_PLACES[command]]])


def wrapped(poses: Floats) -> Floats:
    """With headings from -pi up to pi."""
    return np.column_stack([poses[:, :2], (poses[:, 2] + np.pi) % (2 * np.pi) - np.pi])


def _seen_from_last(poses: Floats) -> Floats:
    """Poses that are so already stay as they are: even a zero's sign is printed."""
    if not poses[-1].any():
        return poses
    (x, y, heading), cos, sin = (poses - poses[-1]).T, np.cos(poses[-1, 2]), np.sin(poses[-1, 2])
    return wrapped(np.column_stack([cos * x + sin * y, cos * y - sin * x, heading])) + 0.0
