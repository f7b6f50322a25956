"""Simulated robots. They send observations, and log what becomes of each."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadtest.target import PATIENCE_SECONDS, api_key
from qi_server.client import Refused, connect, open_stream
from qi_server.samples import sample_observation

SCENES = 16
EPISODE = 500
"""Observations between new prompts."""
STAGES = ("decode_ms", "queue_ms", "preprocess_ms", "infer_ms", "postprocess_ms", "total_ms")
TIMES = ("due", "sent", "answered")
ROW = np.dtype(
    [
        ("robot", "u2"),
        ("outcome", "u1"),
        *((name, "f8") for name in TIMES),
        *((name, "f4") for name in STAGES),
    ]
)


class Outcome(IntEnum):
    UNSENT = 0
    UNANSWERED = 1
    CHUNK = 2
    DROPPED = 3
    ERROR = 4


@dataclass(frozen=True)
class Plan:
    requests: int
    """Of all robots together."""
    robots: int
    rate_hz: float | None
    """For each robot. None asks again as soon as the answer comes."""
    deadline_ms: float | None = None
    frame: tuple[int, int] | None = None
    chunking: bool = True
    phase_seed: int | None = None

    def phases(self) -> NDArray[np.float64]:
        """When in the period each robot sends: evenly spread, or drawn from the seed."""
        if self.phase_seed is None:
            return np.arange(self.robots) / self.robots
        return np.random.default_rng(self.phase_seed).random(self.robots)


class Fleet:
    def __init__(
        self, url: str, metadata: Mapping[str, Any], plan: Plan, stopped: Callable[[], bool]
    ) -> None:
        self.url, self.plan, self.stopped = url, plan, stopped
        self.log = np.zeros(plan.requests, ROW)
        self.log["robot"] = np.arange(plan.requests) % plan.robots
        for name in STAGES:
            self.log[name] = np.nan
        self.errors: set[str] = set()
        self._shape = (metadata["horizon"], metadata["action_dim"])
        self._scenes = [sample_observation(metadata["inputs"], n, frame=plan.frame) for n in range(SCENES)]
        self._prompts = metadata.get("prompts")
        self._chunks: dict[int, Any] = {}

    async def run(self) -> None:
        robots = range(self.plan.robots)
        if self.plan.rate_hz:
            start = monotonic() + 0.5  # Time to connect.
            starts = start + self.plan.phases() / self.plan.rate_hz
            work = [self._push(robot, float(starts[robot]), self.plan.rate_hz) for robot in robots]
        else:
            work = [asyncio.to_thread(self._ask, n) if n % 2 else self._stream_in_turn(n) for n in robots]
        for failure in filter(None, await asyncio.gather(*work, return_exceptions=True)):
            self.errors.add(repr(failure))

    async def _push(self, robot: int, start: float, rate_hz: float) -> None:
        """Open loop: a slow answer delays no observation."""
        awaited: asyncio.Queue[bool] = asyncio.Queue()

        async def send() -> None:
            for row in self._rows(robot):
                due = start + row // self.plan.robots / rate_hz
                await asyncio.sleep(due - monotonic())
                awaited.put_nowait(True)
                await stream.observe(row, self._observe(robot, row, due), deadline_ms=self.plan.deadline_ms)
            awaited.put_nowait(False)

        async def receive() -> None:
            while await awaited.get():
                self._record(robot, await asyncio.wait_for(stream.receive(), PATIENCE_SECONDS))

        async with open_stream(self.url, api_key()) as stream:
            await asyncio.gather(send(), receive())

    async def _stream_in_turn(self, robot: int) -> None:
        async with open_stream(self.url, api_key()) as stream:
            for row in self._rows(robot):
                await stream.observe(row, self._observe(robot, row))
                self._record(robot, await asyncio.wait_for(stream.receive(), PATIENCE_SECONDS))

    def _ask(self, robot: int) -> None:
        """openpi's ask-and-wait."""
        with connect(self.url, api_key(), PATIENCE_SECONDS) as client:
            for row in self._rows(robot):
                try:
                    reply = client.infer(self._observe(robot, row))
                    answer = {"type": "chunk", "actions": reply["actions"], "timing": reply["policy_timing"]}
                except Refused as refusal:
                    answer = {"type": "error", "message": str(refusal)}
                self._record(robot, answer | {"id": row})

    def _rows(self, robot: int) -> Iterator[int]:
        for row in range(robot, self.plan.requests, self.plan.robots):
            if self.stopped():
                return
            yield row

    def _observe(self, robot: int, row: int, due: float | None = None) -> dict[str, Any]:
        prompt = self._prompts[0] if self._prompts else f"pick up cup {row // EPISODE}"
        observation = self._scenes[row % SCENES] | {"prompt": prompt}
        if self.plan.chunking and robot in self._chunks:
            observation |= {"committed_actions": self._chunks[robot][1:], "inference_delay": 1}
        entry, now = self.log[row], monotonic()
        entry["due"], entry["sent"], entry["outcome"] = due or now, now, Outcome.UNANSWERED
        return observation

    def _record(self, robot: int, answer: Mapping[str, Any]) -> None:
        now, outcome = monotonic(), Outcome[answer["type"].upper()]
        if answer["id"] is None:
            raise Refused(answer["message"])
        entry = self.log[answer["id"]]
        if outcome is Outcome.ERROR:
            self.errors.add(answer["message"])
        elif outcome is Outcome.CHUNK:
            actions = self._chunks[robot] = answer["actions"]
            if actions.shape != self._shape or not np.isfinite(actions).all():
                raise ValueError("a chunk has the wrong shape, or is not finite")
            for name in answer["timing"].keys() & STAGES:
                entry[name] = answer["timing"][name]
        entry["answered"], entry["outcome"] = now, outcome
