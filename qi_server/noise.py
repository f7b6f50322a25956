"""The noise of calls that bring none."""

import threading

import numpy as np

from qi_models.interface import Floats


class Noise:
    """Drawing ahead changes when the work is done, never the sequence."""

    def __init__(self, seed: int | None = None) -> None:
        self._generator, self._lock = np.random.default_rng(seed), threading.Lock()
        self._next: Floats | None = None

    def draw(self, shape: tuple[int, int]) -> Floats:
        with self._lock:
            drawn, self._next = self._next, None
            return self._generator.standard_normal(shape, np.float32) if drawn is None else drawn

    def draw_ahead(self, shape: tuple[int, int]) -> None:
        with self._lock:
            if self._next is None:
                self._next = self._generator.standard_normal(shape, np.float32)
