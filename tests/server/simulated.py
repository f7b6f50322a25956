"""The real scheduler on a made-up clock, before a policy whose batches take set times."""

import asyncio
import heapq
import itertools
import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np

from qi_models.errors import RequestError
from qi_server import scheduler
from qi_server.calls import Chunk, Learning, Request
from qi_server.health import Health
from qi_server.polling import Poller
from qi_server.settings import ServerSettings
from qi_server.slots import BATCHES, FreeSlots

DECODE_SECONDS, LEARN_SECONDS = 0.004, 0.03


@dataclass(eq=False)
class Sent:
    """Kinds: good, jpeg, long (a larger variant), other (a variant apart), large, new (prompt), bad, nan."""

    robot: int
    at: float
    kind: str = "good"
    within: float = math.inf
    outcome: object = None
    answered: float | None = None
    session: scheduler.Session | None = None

    @property
    def deadline(self):
        return self.at + self.within

    @property
    def got(self):
        return "chunk" if isinstance(self.outcome, Chunk) else self.outcome[0]


class Slot:
    fits_lane = True

    def send_ahead(self):
        pass


class Simulation:
    """It is the policy, the engine and the threads. A `Sent` of the kind `reset` ends its robot's session."""

    is_polled = True

    def __init__(self, batch_seconds, slowdown=1):
        self.batch_seconds, self.slowdown, self.now = batch_seconds, slowdown, 0.0
        self.slots = [Slot() for _ in range(BATCHES * max(batch_seconds))]
        self.engine, self.engine_lock, self.free = self, threading.Lock(), FreeSlots(self.slots)
        self.motions, self.metrics, self.batches = Mock(), Mock(), []
        self._events, self._numbers, self._sessions, self._learnt = [], itertools.count(), {}, set()

    def play(self, script):
        with patch.object(scheduler, "perf_counter", lambda: self.now):
            asyncio.run(self._play(script))
        return script

    async def _play(self, script):
        poller = Poller(ServerSettings(poll_ms=0))
        poller.linger = lambda: None
        self._scheduler = scheduler.Scheduler(self, Health(60), poller, self.metrics)
        self._scheduler._on_thread = self._on_thread
        for sent in script:
            self._sessions.setdefault(sent.robot, scheduler.Session(served=0))
            self._at(sent.at, self._send, sent)
        while self._events:
            self.now = self._events[0][0]
            while self._events and self._events[0][0] == self.now:
                _, _, work, arguments = heapq.heappop(self._events)
                work(*arguments)
            for _ in range(12):
                await asyncio.sleep(0)
        await asyncio.wait_for(self._scheduler.stop(), 10)

    def _at(self, time, work, *arguments):
        heapq.heappush(self._events, (time, next(self._numbers), work, arguments))

    def _send(self, sent):
        def finish(outcome):
            assert sent.outcome is None
            sent.outcome, sent.answered = outcome, self.now

        sent.session = self._sessions[sent.robot]
        if sent.kind == "reset":
            self._scheduler.end(sent.session)
            self._sessions[sent.robot] = scheduler.Session(served=self.now)
        else:
            message = {"sent": sent, "camera": b"" if sent.kind == "jpeg" else None}
            self._scheduler.submit(scheduler.Job(sent.session, message, finish, sent.deadline))

    def _on_thread(self, work, job, request):
        def run():
            try:
                done.set_result(work(job, request))
            except Exception as error:
                done.set_exception(error)

        done = asyncio.get_running_loop().create_future()
        self._at(self.now + (0 if request else DECODE_SECONDS), run)
        return done

    def prepare(self, message, noise, wait=True):
        sent = message["sent"]
        if sent.kind == "bad":
            raise RequestError("bad")
        if sent.kind == "new" and sent not in self._learnt:
            self._learnt.add(sent)
            self._at(self.now + LEARN_SECONDS, (future := Future()).set_result, None)
            raise Learning(future)
        slot = self.free.take(wait=False)
        slot.fits_lane = sent.kind != "large"
        variant = {"long": (2, 64), "other": (3, 32)}.get(sent.kind, (2, 32))
        return Request(message, SimpleNamespace(prompt=""), variant, noise, slot, self.free, 0)

    def steer(self, request, history):
        request.is_steered = True

    def launch(self, requests):
        assert all(request.is_steered for request in requests)
        calls = [request.message["sent"] for request in requests]
        self._end = self.now + self.slowdown * self.batch_seconds[len(calls)]
        self.batches.append(SimpleNamespace(calls=calls, start=self.now, end=self._end))
        self._at(self._end, lambda: None)
        return calls

    def is_done(self):
        return self.now >= self._end

    def finish(self, calls):
        nan = RequestError("NaN", "invalid_output")
        return [nan if sent.kind == "nan" else Chunk(sent, *[None] * 9) for sent in calls]


def periodic(robots, hz, seconds, within, seed=0, kind="good"):
    phases = np.random.default_rng(seed).random(robots)
    return [
        Sent(robot, (step + phase) / hz, kind, within)
        for step in range(round(hz * seconds))
        for robot, phase in enumerate(phases)
    ]
