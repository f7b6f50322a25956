"""Waiting on the event loop without sleeping. A core that has slept wakes late, and with cold caches."""

import asyncio
from collections.abc import Callable
from time import perf_counter, sleep

from qi_server.settings import ServerSettings

NAP_SECONDS = 20e-6
PERIOD_SECONDS = 0.1
"""Within this, a robot that has been answered is taken to call again."""


class Poller:
    def __init__(self, settings: ServerSettings) -> None:
        # Linux stops a real-time thread that never sleeps, for 50 ms of every second.
        self._naps, self._linger_seconds = bool(settings.realtime_priority), settings.poll_ms / 1e3
        self._awake_until = self._calm_until = 0.0
        self._lingering: asyncio.Task[None] | None = None

    async def until(self, condition: Callable[[], bool]) -> None:
        """The loop serves its sockets meanwhile."""
        while not condition():
            if self._naps:
                sleep(NAP_SECONDS)
            await asyncio.sleep(0)

    def expect(self, seconds: float) -> None:
        """The GPU has been given about so much work."""
        self._calm_until = perf_counter() + seconds / 2

    def is_calm(self) -> bool:
        """Whether another thread can take the GIL now without delaying a call or its reply."""
        return not 0 < perf_counter() - self._calm_until < PERIOD_SECONDS

    def linger(self) -> None:
        """Keeps the loop awake for the next call."""
        self._awake_until = perf_counter() + self._linger_seconds
        if not self._lingering or self._lingering.done():
            self._lingering = asyncio.create_task(self.until(lambda: perf_counter() > self._awake_until))

    def relax(self) -> None:
        """Another thread has urgent work, for which it should not have to contest the GIL."""
        self._awake_until = 0.0
