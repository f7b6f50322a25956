"""Whose observation runs next.

It lives on the event loop. Two tasks take jobs, so that one prepares and uploads while the other's call runs.
The loop itself launches a graph and polls for its end, since waking a thread costs as much as preparing a
call. Only what would hold the loop up goes to a thread: large or compressed frames, and a model on a CPU.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypeVar

from qi_models.errors import RequestError
from qi_server.calls import Chunk, Learning, Request
from qi_server.health import Health
from qi_server.motion import Plan
from qi_server.noise import Noise
from qi_server.observation import is_light
from qi_server.policy import SLOTS, Policy
from qi_server.polling import Poller

T = TypeVar("T")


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
    """Called exactly once. It must not block, raise or call the scheduler."""
    deadline: float = math.inf
    tick: int | None = None
    """With it, the chunk continues the session's last."""


@dataclass(eq=False)
class Attempt:
    """One worker's go at a session's turn. Until it starts, each newer job of the session replaces `job`."""

    job: Job
    started: bool = False


class Scheduler:
    def __init__(self, policy: Policy, health: Health, poller: Poller) -> None:
        self._policy, self._health, self._poller = policy, health, poller
        self._threads, self._change = ThreadPoolExecutor(SLOTS, "qi-worker"), asyncio.Event()
        self._waiting: dict[Session, Job] = {}
        """In the order of their turns. A newer job takes the older one's place."""
        self._parked: dict[Session, tuple[Job, Future[None]]] = {}
        """Jobs whose prompt is being encoded. They hold no worker and no turn."""
        self._claimed: set[Session] = set()
        """Those with an attempt that has not started."""
        self._line: list[Attempt] = []
        """Those that have been prepared. The first may run."""
        self._stopping = False
        self._loop = asyncio.get_running_loop()
        self._workers = [asyncio.create_task(self._work()) for _ in range(SLOTS)]

    def submit(self, job: Job) -> None:
        if self._stopping:
            job.finish(Dropped("stopping"))
            return
        self._drop_queued(job.session, Dropped("superseded"))
        self._waiting[job.session] = job
        self._change.set()

    def end(self, session: Session) -> None:
        """Drops its jobs. One that is running cannot be stopped, but its chunk is thrown away."""
        session.ended = True
        self._drop_queued(session, Dropped("reset"))
        self._waiting.pop(session, None)
        self._change.set()

    async def stop(self) -> None:
        """Drops what has not started, and waits for what has."""
        self._stopping = True
        for session in [*self._waiting, *self._parked]:
            self._drop_queued(session, Dropped("stopping"))
        self._waiting.clear()
        self._change.set()
        await asyncio.gather(*self._workers)
        self._threads.shutdown()

    def _drop_queued(self, session: Session, dropped: Dropped) -> None:
        """A job that waited is left in its place, for the caller to replace or remove."""
        if session in self._waiting:
            self._waiting[session].finish(dropped)
        elif session in self._parked:
            self._parked.pop(session)[0].finish(dropped)

    async def _work(self) -> None:
        while attempt := await self._take():
            outcome = await self._try(attempt)
            if isinstance(outcome, Future):
                self._park(attempt, outcome)
            else:
                attempt.job.finish(outcome)  # Before the next may run, so that chunks leave in order.
                await asyncio.sleep(0)
            self._health.rests(attempt)
            if not attempt.started:
                self._claimed.remove(attempt.job.session)
            if attempt in self._line:
                self._line.remove(attempt)
            if self._policy.engine.is_polled:
                self._poller.linger()
            self._change.set()
            del attempt  # Or an idle worker would hold on to its frames.

    def _park(self, attempt: Attempt, future: Future[None]) -> None:
        job = attempt.job
        if job.session in self._waiting:
            job.finish(Dropped("superseded"))
        elif dropped := self._reason_to_drop(attempt):
            job.finish(dropped)
        else:
            self._parked[job.session] = job, future
            future.add_done_callback(self._resume_soon)

    def _resume_soon(self, future: Future[None]) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # The loop has closed, after dropping what was parked.
            self._loop.call_soon_threadsafe(self._resume, future)

    def _resume(self, future: Future[None]) -> None:
        error = future.exception()
        for session in [session for session, (_, its) in self._parked.items() if its is future]:
            job = self._parked.pop(session)[0]
            if isinstance(error, RequestError):
                job.finish(Refusal.of(error))
            else:
                self._waiting[session] = job
        self._change.set()

    async def _take(self) -> Attempt | None:
        while not self._stopping:
            for session in self._waiting:
                if session not in self._claimed:
                    self._claimed.add(session)
                    return Attempt(self._waiting.pop(session))
            self._change.clear()
            await self._change.wait()
        return None

    async def _try(self, attempt: Attempt) -> Outcome | Future[None]:
        try:
            while not (dropped := self._reason_to_drop(attempt)):
                self._health.advances(attempt)
                with await self._prepare(attempt.job) as request:
                    await self._await_turn(attempt, request)
                    if attempt.started:
                        return await self._run(attempt, request)
            return dropped
        except Learning as learning:
            return learning.future
        except RequestError as error:
            self._health.refused(error)
            return Refusal.of(error)
        except Exception as error:
            return Refusal("internal", self._health.failed(error))

    async def _prepare(self, job: Job) -> Request:
        if is_light(job.observation):
            try:
                return self._policy.prepare(job.observation, job.session.noise, wait=False)
            except Empty:
                pass  # The program that holds the policy is calling it too.
        return await self._on_thread(self._policy.prepare, job.observation, job.session.noise)

    async def _await_turn(self, attempt: Attempt, request: Request) -> None:
        """Returns when the attempt has started, has a newer job, or is to be dropped."""
        session = attempt.job.session
        if attempt not in self._line:
            self._line.append(attempt)
        if self._line[0] is not attempt:
            await self._on_thread(request.slot.send_ahead)
        while not self._reason_to_drop(attempt):
            # Once the turn has come, it is used: a client that outpaces decoding still gets chunks.
            if self._line[0] is attempt:
                attempt.started = True
                self._claimed.remove(session)
                if session in self._waiting:
                    self._change.set()
                return
            if newer := self._waiting.pop(session, None):
                attempt.job.finish(Dropped("superseded"))
                attempt.job = newer
                return
            self._change.clear()
            await self._change.wait()

    async def _run(self, attempt: Attempt, request: Request) -> Outcome:
        job, prompt = attempt.job, request.observation.prompt
        self._health.advances(attempt)
        # Only now is the session's last chunk known: it may be the one that ran while this job waited.
        if not (plan := job.session.plan):
            history = None
        elif job.tick is None:
            history = self._policy.motions.remembered(plan, job.observation, prompt)
        else:
            history = plan.at(job.tick)
        chunk = await self._compute(request, history)
        self._health.succeeded()
        if dropped := self._reason_to_drop(attempt):
            return dropped
        job.session.plan = Plan(job.tick, chunk.actions, prompt)
        return chunk

    async def _compute(self, request: Request, history: Mapping[str, Any] | None) -> Chunk:
        policy = self._policy
        if not policy.engine.is_polled:
            return await self._on_thread(policy.run, request, history)
        await self._poller.until(partial(policy.engine_lock.acquire, blocking=False))
        try:
            flight = policy.launch(request, history)
            self._poller.expect(policy.warm_up_seconds)
            await self._poller.until(policy.engine.is_done)
            return policy.finish(flight)
        finally:
            policy.engine_lock.release()

    async def _on_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        self._poller.relax()
        return await self._loop.run_in_executor(self._threads, work, *arguments)

    def _reason_to_drop(self, attempt: Attempt) -> Dropped | None:
        if attempt.job.session.ended:
            return Dropped("reset")
        if perf_counter() > attempt.job.deadline:
            return Dropped("deadline")
        return Dropped("stopping") if self._stopping and not attempt.started else None
