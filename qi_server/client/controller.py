"""The client for a control loop: it is asked for one action at each tick, and never waits for the server."""

import asyncio
import inspect
import itertools
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Literal, TypeVar

from qi_server import wire
from qi_server.client.common import CaFile, Refused
from qi_server.client.link import Link
from qi_server.client.planner import Action, Pacing, Planner, Report
from qi_server.client.stream import open_stream, pack_observation, pack_reset

log = logging.getLogger(__name__)

T = TypeVar("T")
Observation = Mapping[str, Any]
JOINTS = ("state_names", "state_units", "action_names", "action_units", "action_space")
CONTRACT = (
    "inputs",
    "horizon",
    "action_dim",
    "family",
    "random_weights",
    "max_delay",
    "action_step",
    *JOINTS,
)
"""A server that comes back with any of these changed is not the one that the robot was started with."""


class _Controller:
    metadata: dict[str, Any]

    def __init__(
        self, url: str, rate_hz: float, api_key: str | None = None, ca_file: CaFile = None, **pacing: Any
    ) -> None:
        """The other keywords are those of `Pacing`."""
        self._pacing = Pacing(rate_hz, **pacing)
        self._link = Link(partial(open_stream, url, api_key, ca_file))
        self._ids = itertools.count()
        self._prompt: dict[str, Any] = {}
        self._server: Mapping[str, Any] | None = None

    @property
    def status(self) -> Literal["connected", "too_slow", "disconnected"]:
        """As of the last tick."""
        if self._server is None:
            return "disconnected"
        return "too_slow" if self._planner.is_too_slow else "connected"

    @property
    def chunks(self) -> int:
        """How many have been joined. It is cheaper than `report`."""
        return self._planner.chunks

    def report(self) -> Report:
        return self._planner.report()

    def upcoming(self) -> list[Action]:
        """The actions of the next ticks, unless another chunk comes."""
        return self._planner.upcoming()

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode. No action that is queued or being computed will be played."""
        self._planner.reset()
        self._prompt = {}
        self._link.send(pack_reset(seed))

    async def _start(self) -> None:
        self._server = self.metadata = await self._link.start()
        self._planner = Planner(self.metadata, self._pacing)

    def _wants_observation(self, now: float) -> bool:
        while self._link.events:
            event, arrived = self._link.events.popleft()
            if event["type"] in ("connected", "lost"):
                self._server = event.get("metadata")
                self._planner.lose_connection()
            elif event["type"] != "reset" and self._planner.hear(event, arrived, now):
                _raise_if_refused(event)
        if self._server is None:
            return False
        for key in CONTRACT:
            if self._server.get(key) != self.metadata.get(key):
                raise Refused(f"the server came back with another {key}: {self._server.get(key)}")
        return self._planner.wants_observation(now)

    def _send(self, observation: Observation | None, observed: float) -> None:
        if observation is None:
            return
        # The server remembers the prompt too, but not over a restart.
        self._prompt = wire.prompt_fields(observation) or self._prompt
        id, age_ms = next(self._ids), 1e3 * (perf_counter() - observed)
        fields = {**observation, **self._prompt, **self._planner.motion()}
        deadline_ms = max(0.0, 1e3 * self._pacing.max_age_s - age_ms)
        message = pack_observation(id, fields, deadline_ms=deadline_ms, age_ms=age_ms)
        if len(message) > (limit := (self._server or self.metadata)["max_message_bytes"]):
            raise Refused(f"the observation has {len(message)} bytes, and the server takes {limit}")
        self._planner.ask(id, observed, perf_counter())
        self._link.send(message)


def _raise_if_refused(answer: Mapping[str, Any]) -> None:
    if answer["type"] == "error" and answer["cause"] == "internal":
        log.warning("%s", answer["message"])  # No fault of the robot's, and a restart may mend it.
    elif answer["type"] == "error":
        raise Refused(answer["message"])


class AsyncController(_Controller):
    async def __aenter__(self) -> "AsyncController":
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._link.stop()

    async def next_action(
        self, observe: Observation | Callable[[], Observation | Awaitable[Observation | None] | None]
    ) -> Action | None:
        """As `Controller.next_action`."""
        if self._wants_observation(now := perf_counter()):
            observation = observe() if callable(observe) else observe
            self._send(await observation if inspect.isawaitable(observation) else observation, now)
        return self._planner.play(perf_counter())


class Controller(_Controller):
    """The socket is served by a thread of its own."""

    def __enter__(self) -> "Controller":
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="qi-client", daemon=True)
        self._thread.start()
        try:
            self._run(self._start())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._run(self._link.stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def next_action(self, observe: Observation | Callable[[], Observation | None]) -> Action | None:
        """Call it once a tick, and play what it returns. None means that the robot has to hold.

        A function is only called on the ticks that need an observation, and may return None if it has none.
        Raises `Refused`.
        """
        if self._wants_observation(now := perf_counter()):
            self._send(observe() if callable(observe) else observe, now)
        return self._planner.play(perf_counter())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
