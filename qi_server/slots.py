"""The slots that hold no call. Any thread may take one."""

import threading
from collections.abc import Sequence
from queue import Empty

from qi_server.staging import Slot

BATCHES = 2
"""One runs while the next is prepared."""


class FreeSlots:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.large, self._count = slots[:BATCHES], len(slots)
        self._small, self._large = list(slots[BATCHES:]), list(self.large)
        self._freed = threading.Condition()

    def are_all(self) -> bool:
        return len(self._small) + len(self._large) == self._count

    def take(self, wait: bool) -> Slot:
        """A small one if there is one. Raises `queue.Empty` if it is not to `wait`."""
        return self._take(wait, self._small, self._large)

    def trade_for_large(self, slot: Slot, wait: bool) -> Slot:
        large = self._take(wait, self._large)
        self.put(slot)
        return large

    def put(self, slot: Slot) -> None:
        with self._freed:
            (self._large if slot in self.large else self._small).append(slot)
            self._freed.notify_all()

    def _take(self, wait: bool, *kinds: list[Slot]) -> Slot:
        with self._freed:
            while True:
                for free in kinds:
                    if free:
                        return free.pop()
                if not wait:
                    raise Empty
                self._freed.wait()
