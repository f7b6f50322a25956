"""Whether the robot's state is like that of training. Nothing is refused: a model may still cope."""

import logging
import math
import time

import numpy as np

from qi_models.interface import Floats, Signature
from qi_server.robots import describe_state

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0
TURN = 2 * math.pi
WIDE_RANGE = 20
"""No joint spans this many radians."""
CALLS_TO_SUSPECT = 30


class StateWatch:
    def __init__(self, signature: Signature) -> None:
        self._joints = describe_state(signature)
        self._low, self._high = np.array(signature.state_range or ((0, 0),) * signature.state_dim, float).T
        width = self._high - self._low
        # A joint that never moved has no scale to judge by, and the model does not see it.
        self._middle, self._reach = (self._low + self._high) / 2, np.where(width > 0, 1.5 * width, np.inf)
        self._wide = np.flatnonzero(width > WIDE_RANGE)
        self._logged, self._count = -math.inf, 0
        self._small_calls = 0 if len(self._wide) > 1 else None
        self._check_units(width)

    def is_far(self, state: Floats) -> bool:
        """Whether a joint is beyond its range in training by more than that range's width."""
        if self._small_calls is not None:
            self._suspect_radians(state)
        far = np.abs(state - self._middle) > self._reach
        if not far.any():
            return False
        self._count += 1
        if time.monotonic() - self._logged >= LOG_SECONDS:
            self._logged, index = time.monotonic(), int(far.argmax())
            log.warning(
                "State %r is %g, far outside training's %g to %g; check its unit (%d such calls so far)",
                self._joints[index][0],
                state[index],
                self._low[index],
                self._high[index],
                self._count,
            )
        return True

    def _suspect_radians(self, state: Floats) -> None:
        """Radians sent to a model trained on degrees are in range, and look like a robot that never moves."""
        calls = (self._small_calls or 0) + 1
        is_small = (np.abs(state[self._wide]) <= TURN).all()
        self._small_calls = calls if is_small and calls < CALLS_TO_SUSPECT else None
        if is_small and calls == CALLS_TO_SUSPECT:
            index = self._wide[0]
            log.warning(
                "The state has stayed within one turn in radians, while in training %r went from %g to %g: "
                "does the robot send radians to a model trained on degrees?",
                self._joints[index][0],
                self._low[index],
                self._high[index],
            )

    def _check_units(self, width: Floats) -> None:
        reach = np.maximum(abs(self._low), abs(self._high))
        units = np.array([unit for _, unit in self._joints])
        radians, degrees = (units == "rad") & (width > WIDE_RANGE), (units == "deg") & (width > 0)
        for index in np.flatnonzero(radians | (degrees & (reach[degrees] <= TURN).all()))[:1]:
            log.warning(
                "The robot's file gives %r in %s, but in training it went from %g to %g. Qi converts no unit",
                *self._joints[index],
                self._low[index],
                self._high[index],
            )
