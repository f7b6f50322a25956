"""How long batches take, and so how large one may be."""

from collections.abc import Mapping, Sequence

import numpy as np

MARGIN = 1.1
"""A batch only grows to a size that would still be in time if it took so much longer."""
MAX_CHANGE = 1.05
"""From one batch to the next, so that a single stall is not taken for the new pace."""


class Pace:
    """The warm-up's times, scaled by one factor that follows the GPU's clock and the work's usual size."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        """For each size of batch, smallest first."""
        self._sizes, self.largest, self._scale = list(seconds), max(seconds), 1.0
        counts = range(self.largest + 1)
        self._seconds = np.interp(counts, [0, *seconds], [0, *seconds.values()]).tolist()

    def seconds(self, calls: int) -> float:
        """Until so many have run."""
        full, rest = divmod(calls, self.largest)
        return self._scale * (full * self._seconds[-1] + self._seconds[rest])

    def size(self, deadlines: Sequence[float], now: float) -> int:
        """How many of these calls, from the first on, can run together and all be in time. At least one."""
        fitting = (
            size
            for size in reversed(self._sizes)
            if size <= len(deadlines) and now + MARGIN * self.seconds(size) <= min(deadlines[:size])
        )
        return next(fitting, 1)

    def note(self, size: int, seconds: float) -> None:
        self._scale *= min(max(seconds / self.seconds(size), 1 / MAX_CHANGE), MAX_CHANGE)
