"""Whose observation runs next.

Two workers take jobs, so that one decodes and uploads while the other's call runs. A job stays on one
thread from start to end, so an idle server adds no hand-over.
"""

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, NamedTuple

from qi_models.errors import RequestError
from qi_server.calls import Chunk, Learning, Request
from qi_server.health import Health
from qi_server.motion import Plan
from qi_server.noise import Noise
from qi_server.policy import SLOTS, Policy


class Dropped(NamedTuple):
    reason: Literal["superseded", "deadline", "reset", "stopping"]


class Refusal(NamedTuple):
    cause: str
    message: str

    @classmethod
    def of(cls, error: RequestError) -> "Refusal":
        return cls(error.cause, str(error))


Outcome = Chunk | Dropped | Refusal


@dataclass(eq=False)
class Session:
    """What one episode of one connection keeps."""

    noise: Noise = field(default_factory=Noise)
    plan: Plan | None = None
    ended: bool = False


@dataclass(eq=False)
class Job:
    session: Session
    observation: Mapping[str, Any]
    finish: Callable[[Outcome], object]
    """Called exactly once, from any thread. It must not block."""
    deadline: float = math.inf
    tick: int | None = None
    """With it, the chunk continues the session's last."""


@dataclass(eq=False)
class Attempt:
    """One worker's go at a session's turn. Until it starts, each newer job of the session replaces `job`."""

    job: Job
    started: bool = False


class Scheduler:
    def __init__(self, policy: Policy, health: Health) -> None:
        self._policy, self._health = policy, health
        self._lock = threading.Lock()
        self._arrival, self._change = threading.Condition(self._lock), threading.Condition(self._lock)
        self._waiting: dict[Session, Job] = {}
        """In the order of their turns. A newer job takes the older one's place."""
        self._parked: dict[Session, tuple[Job, Future[None]]] = {}
        """Jobs whose prompt is being encoded. They hold no worker and no turn."""
        self._claimed: set[Session] = set()
        """Those with an attempt that has not started."""
        self._line: list[Attempt] = []
        """Those that have been prepared. The first may run."""
        self._stopping = False
        self._workers = [
            threading.Thread(target=self._work, name="qi-worker", daemon=True) for _ in range(SLOTS)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._stopping:
                job.finish(Dropped("stopping"))
                return
            if older := self._waiting.get(job.session):
                older.finish(Dropped("superseded"))
            elif job.session in self._parked:
                self._parked.pop(job.session)[0].finish(Dropped("superseded"))
            self._waiting[job.session] = job
            (self._change if job.session in self._claimed else self._arrival).notify()

    def end(self, session: Session) -> None:
        """Drops its jobs. One that is running cannot be stopped, but its chunk is thrown away."""
        with self._lock:
            session.ended = True
            if job := self._waiting.pop(session, None):
                job.finish(Dropped("reset"))
            if session in self._parked:
                self._parked.pop(session)[0].finish(Dropped("reset"))
            self._change.notify()

    def stop(self) -> None:
        """Drops what has not started, and waits for what has."""
        with self._lock:
            self._stopping = True
            while self._waiting:
                self._waiting.popitem()[1].finish(Dropped("stopping"))
            while self._parked:
                self._parked.popitem()[1][0].finish(Dropped("stopping"))
            self._arrival.notify_all()
            self._change.notify()
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while attempt := self._take():
            outcome = self._try(attempt)
            self._health.rests()
            with self._lock:
                if isinstance(outcome, Future):
                    self._park(attempt, outcome)
                else:
                    attempt.job.finish(outcome)  # Before the next may run, so that chunks leave in order.
                if not attempt.started:
                    self._claimed.remove(attempt.job.session)
                if attempt in self._line:
                    self._line.remove(attempt)
                    self._change.notify()
            if isinstance(outcome, Future):
                outcome.add_done_callback(self._resume)
            del attempt  # Or an idle worker would hold on to its frames.

    def _park(self, attempt: Attempt, future: Future[None]) -> None:
        job = attempt.job
        if job.session in self._waiting:
            job.finish(Dropped("superseded"))
        elif dropped := self._reason_to_drop(attempt):
            job.finish(dropped)
        else:
            self._parked[job.session] = job, future

    def _resume(self, future: Future[None]) -> None:
        error = future.exception()
        with self._lock:
            for session in [session for session, (_, its) in self._parked.items() if its is future]:
                job = self._parked.pop(session)[0]
                if isinstance(error, RequestError):
                    job.finish(Refusal.of(error))
                else:
                    self._waiting[session] = job
                    self._arrival.notify()

    def _take(self) -> Attempt | None:
        with self._lock:
            while not self._stopping:
                for session in self._waiting:
                    if session not in self._claimed:
                        self._claimed.add(session)
                        return Attempt(self._waiting.pop(session))
                self._arrival.wait()
        return None

    def _try(self, attempt: Attempt) -> Outcome | Future[None]:
        try:
            while not (dropped := self._reason_to_drop(attempt)):
                self._health.advances()
                with self._policy.prepare(attempt.job.observation, attempt.job.session.noise) as request:
                    self._await_turn(attempt, request)
                    if attempt.started:
                        return self._run(attempt, request)
            return dropped
        except Learning as learning:
            return learning.future
        except RequestError as error:
            self._health.refused(error)
            return Refusal.of(error)
        except Exception as error:
            return Refusal("internal", self._health.failed(error))

    def _await_turn(self, attempt: Attempt, request: Request) -> None:
        """Returns when the attempt has started, has a newer job, or is to be dropped."""
        session = attempt.job.session
        with self._lock:
            if attempt not in self._line:
                self._line.append(attempt)
            has_to_wait = self._line[0] is not attempt
        if has_to_wait:
            request.slot.send_ahead()
        with self._lock:
            while not self._reason_to_drop(attempt):
                # Once the turn has come, it is used: a client that outpaces decoding still gets chunks.
                if self._line[0] is attempt:
                    attempt.started = True
                    self._claimed.remove(session)
                    if session in self._waiting:
                        self._arrival.notify()
                    return
                if newer := self._waiting.pop(session, None):
                    attempt.job.finish(Dropped("superseded"))
                    attempt.job = newer
                    return
                self._change.wait()

    def _run(self, attempt: Attempt, request: Request) -> Outcome:
        job, plan = attempt.job, attempt.job.session.plan
        self._health.advances()
        # Only now is the session's last chunk known: it may be the one that ran while this job waited.
        chunk = self._policy.run(request, plan.at(job.tick) if plan and job.tick is not None else None)
        self._health.succeeded()
        if dropped := self._reason_to_drop(attempt):
            return dropped
        job.session.plan = None if job.tick is None else Plan(job.tick, chunk.actions)
        return chunk

    def _reason_to_drop(self, attempt: Attempt) -> Dropped | None:
        if attempt.job.session.ended:
            return Dropped("reset")
        if perf_counter() > attempt.job.deadline:
            return Dropped("deadline")
        return Dropped("stopping") if self._stopping and not attempt.started else None
