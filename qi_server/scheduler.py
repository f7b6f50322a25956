"""Whose observations run next, and which of them together.

It lives on the event loop. One task runs batch after batch, and meanwhile the next jobs are prepared and
uploaded. The loop itself launches a graph and polls for its end, since waking a thread costs as much as
preparing a call. Only what would hold the loop up goes to a thread: large or compressed frames, and a model
on a CPU.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty
from time import perf_counter
from typing import Any, TypeVar

from qi_models.errors import RequestError
from qi_server.calls import Chunk, Learning, Request
from qi_server.health import Health
from qi_server.jobs import Dropped, Job, Outcome, Refusal, Session
from qi_server.metrics import Metrics
from qi_server.motion import Plan
from qi_server.observation import is_light
from qi_server.pace import Pace
from qi_server.policy import Policy
from qi_server.polling import Poller
from qi_server.turns import in_order

T = TypeVar("T")


@dataclass(eq=False)
class Attempt:
    """A job that has been given a slot."""

    job: Job
    request: Request | None = None
    """None while a thread prepares it."""
    overtaken: bool = False
    """Its turn came meanwhile. It is then not replaced, so a client that outpaces decoding gets chunks."""


Batch = dict[Job, Request]


class Scheduler:
    def __init__(self, policy: Policy, health: Health, poller: Poller, metrics: Metrics) -> None:
        self._policy, self._health, self._poller, self._metrics = policy, health, poller, metrics
        self._pace, self._slots = Pace(policy.batch_seconds), len(policy.engine.slots)
        # One for each slot, so that a job which waits for a large slot never holds up one that has it.
        self._threads = ThreadPoolExecutor(self._slots, "qi-worker")
        self._waiting: dict[Session, Job] = {}
        """The newest job of each, until it is prepared."""
        self._parked: dict[Session, tuple[Job, Future[None]]] = {}
        """Jobs whose prompt is being encoded. They hold no slot and no turn."""
        self._line: dict[Session, Attempt] = {}
        self._running: set[Session] = set()
        self._busy_until = 0.0
        self._stopping = False
        self._loop, self._change = asyncio.get_running_loop(), asyncio.Event()
        self._runner = asyncio.create_task(self._run_batches())

    def submit(self, job: Job) -> None:
        if self._stopping:
            job.finish(Dropped("stopping"))
            return
        self._drop_queued(job.session, Dropped("superseded"))
        self._enqueue(job)
        self._changed()

    def end(self, session: Session) -> None:
        """Drops its jobs. One that is running cannot be stopped, but its chunk is thrown away."""
        session.ended = True
        self._drop_queued(session, Dropped("reset"))
        self._changed()

    async def stop(self) -> None:
        """Drops what has not started, and waits for what has."""
        self._stopping = True
        for session in [*self._waiting, *self._parked]:
            self._drop_queued(session, Dropped("stopping"))
        self._changed()
        await self._runner
        self._threads.shutdown()

    def _enqueue(self, job: Job) -> None:
        job.session.wait(perf_counter(), job.deadline)
        self._waiting[job.session] = job

    def _drop_queued(self, session: Session, dropped: Dropped) -> None:
        if session in self._waiting:
            self._waiting.pop(session).finish(dropped)
        elif session in self._parked:
            self._parked.pop(session)[0].finish(dropped)

    def _changed(self) -> None:
        if self._running:
            self._loop.call_soon(self._look_ahead)
        else:
            self._change.set()

    def _look_ahead(self) -> None:
        if self._running:
            self._move_up(self._slots)

    async def _run_batches(self) -> None:
        while self._line or not self._stopping:
            self._change.clear()
            if batch := self._choose(self._move_up(self._pace.largest)):
                await self._run(batch)
                del batch  # Or an idle server would hold on to its frames.
            elif self._line or not self._stopping:
                await self._change.wait()

    def _move_up(self, wanted: int) -> list[Attempt]:
        """Drops what is in vain, and prepares jobs until so many are ready. Returns the line, in order."""
        line, ahead = [], 0
        for session in in_order(self._line.keys() | self._waiting.keys()):
            if (attempt := self._line.get(session)) and attempt.request:
                is_replaced = self._running and session in self._waiting and not attempt.overtaken
                if dropped := Dropped("superseded") if is_replaced else self._in_vain(attempt.job, ahead):
                    self._leave(attempt).finish(dropped)
            if session in self._waiting and session not in self._line:
                if dropped := self._in_vain(self._waiting[session], ahead):
                    self._drop_queued(session, dropped)
                elif wanted > 0 and len(self._line) + len(self._running) < self._slots:
                    self._prepare(self._waiting.pop(session))
            if (attempt := self._line.get(session)) and self._steer(attempt):
                line.append(attempt)
                wanted -= bool(attempt.request)
            ahead += session in self._line or session in self._waiting
        return line

    def _in_vain(self, job: Job, ahead: int) -> Dropped | None:
        """A job that has the engine to itself always runs, which also corrects an estimate that is wrong."""
        if dropped := self._unwanted(job) or (self._stopping and Dropped("stopping")):
            return dropped
        is_alone = not self._running and len(self._line) + len(self._waiting) == 1
        if is_alone or max(perf_counter(), self._busy_until) + self._pace.seconds(ahead + 1) <= job.deadline:
            return None
        self._metrics.overloads.inc()
        return Dropped("deadline")

    def _unwanted(self, job: Job) -> Dropped | None:
        if job.session.ended:
            return Dropped("reset")
        return Dropped("deadline") if perf_counter() > job.deadline else None

    def _prepare(self, job: Job) -> None:
        attempt = self._line[job.session] = Attempt(job)
        request = None
        try:
            if is_light(job.observation):
                request = self._policy.prepare(job.observation, job.session.noise, wait=False)
        except Empty:
            pass  # The program that holds the policy is calling it too.
        except Exception as error:
            self._fail(attempt, error)
            return
        if request and not (self._running and request.can_go_ahead):
            attempt.request = request
        else:
            self._health.advances(attempt)
            self._on_thread(self._prepare_aside, job, request).add_done_callback(
                partial(self._take_prepared, attempt)
            )

    def _prepare_aside(self, job: Job, request: Request | None) -> Request:
        """On a thread."""
        request = request or self._policy.prepare(job.observation, job.session.noise)
        try:
            if self._running and request.can_go_ahead:
                request.slot.send_ahead()
        except Exception:
            request.release()
            raise
        return request

    def _take_prepared(self, attempt: Attempt, prepared: asyncio.Future[Request]) -> None:
        self._health.rests(attempt)
        if error := prepared.exception():
            self._fail(attempt, error)
        else:
            attempt.request = prepared.result()
        self._changed()

    def _steer(self, attempt: Attempt) -> bool:
        """Once the session's last chunk is known: it may be the one that ran while this job waited."""
        job, request = attempt.job, attempt.request
        if not request or request.is_steered or job.session in self._running:
            return True
        try:
            if not (plan := job.session.plan):
                history = None
            elif job.tick is None:
                history = self._policy.motions.remembered(plan, job.observation, request.observation.prompt)
            else:
                history = plan.at(job.tick)
            self._policy.steer(request, history)
        except Exception as error:
            self._fail(attempt, error)
            return False
        return True

    def _leave(self, attempt: Attempt) -> Job:
        del self._line[attempt.job.session]
        if attempt.request:
            attempt.request.release()
        self._changed()
        return attempt.job

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        job = self._leave(attempt)
        if not isinstance(error, Learning):
            job.finish(self._refusal(error))
        elif job.session in self._waiting:
            job.finish(Dropped("superseded"))
        elif dropped := self._unwanted(job) or (self._stopping and Dropped("stopping")):
            job.finish(dropped)
        else:
            self._parked[job.session] = job, error.future
            error.future.add_done_callback(self._resume_soon)

    def _refusal(self, error: BaseException) -> Refusal:
        if not isinstance(error, RequestError):
            return Refusal("internal", self._health.failed(error))
        self._health.refused(error)
        return Refusal.of(error)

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
                self._enqueue(job)
        self._changed()

    def _choose(self, line: Sequence[Attempt]) -> Batch:
        """The first that is ready, and as many that can join it as leave all of them in time."""
        ready = [(attempt.job, attempt.request) for attempt in line if attempt.request]
        if not ready:
            return {}
        fellows = ready[:1] + [(job, request) for job, request in ready[1:] if request.can_join(ready[0][1])]
        now = perf_counter()
        batch = dict(fellows[: self._pace.size([job.deadline for job, _ in fellows], now)])
        for attempt in line[: len(batch)]:
            attempt.overtaken |= not attempt.request
        for job in batch:
            del self._line[job.session]
            job.session.serve(now)
            if newer := self._waiting.get(job.session):
                self._enqueue(newer)
        return batch

    async def _run(self, batch: Batch) -> None:
        started, size = perf_counter(), len(batch)
        self._running, self._busy_until = {job.session for job in batch}, started + self._pace.seconds(size)
        self._health.advances(self)
        if self._line or self._waiting:
            self._changed()
        results: Sequence[Chunk | Exception]
        try:
            results = await self._compute(list(batch.values()))
        except Exception as error:
            results = [error] * size
        took = perf_counter() - started
        for (job, request), result in zip(batch.items(), results, strict=True):
            request.release()
            job.finish(self._outcome(job, request, result))
        self._running, self._busy_until = set(), 0.0
        await asyncio.sleep(0)  # The answers leave before anything else is done.
        self._health.rests(self)
        self._pace.note(size, took)
        self._metrics.batch_size.observe(size)
        if self._policy.engine.is_polled:
            self._poller.linger()

    def _outcome(self, job: Job, request: Request, result: Chunk | Exception) -> Outcome:
        if isinstance(result, Exception):
            return self._refusal(result)
        self._health.succeeded()
        if dropped := self._unwanted(job):
            return dropped
        job.session.plan = Plan(job.tick, result.actions, request.observation.prompt)
        return result

    async def _compute(self, requests: Sequence[Request]) -> list[Chunk | Exception]:
        policy = self._policy
        if not policy.engine.is_polled:
            return await self._on_thread(policy.run, requests)
        await self._poller.until(partial(policy.engine_lock.acquire, blocking=False))
        try:
            flight = policy.launch(requests)
            self._poller.expect(self._pace.seconds(len(requests)))
            await self._poller.until(policy.engine.is_done)
            return policy.finish(flight)
        finally:
            policy.engine_lock.release()

    def _on_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        self._poller.relax()
        return self._loop.run_in_executor(self._threads, work, *arguments)
