"""What stands behind every transport: the scheduler, health and metrics. It lives on the event loop."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch

from qi_server import realtime
from qi_server.calls import Chunk
from qi_server.frame_service import FrameService
from qi_server.health import Health
from qi_server.metrics import Metrics
from qi_server.policy import Policy
from qi_server.polling import Poller
from qi_server.scheduler import Job, Outcome, Refusal, Scheduler, Session
from qi_server.settings import ServerSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
LAUNCH_SECONDS = 0.002
"""By then a call has reached the GPU, and Python has nothing to do until it ends."""
MIN_STALL_SECONDS, STALL_FACTOR = 5, 20


class Service:
    def __init__(self, policy: Policy, settings: ServerSettings) -> None:
        self.policy, self.settings = policy, settings
        self.health = Health(
            settings.stall_seconds or max(MIN_STALL_SECONDS, STALL_FACTOR * policy.warm_up_seconds)
        )
        poller, gpu_bytes = Poller(settings), torch.cuda.memory_reserved if policy.backend.gpu else lambda: 0
        self.metrics = Metrics(policy.metadata, gpu_bytes, poller.is_calm)
        self.metrics.ready.set_function(self.is_ready)
        if recorder := policy.recorder:
            self.metrics.unrecorded.set_function(lambda: recorder.lost)
        self.scheduler = Scheduler(policy, self.health, poller)
        self.frames = FrameService(policy)
        self._loop, self._last_job = asyncio.get_running_loop(), 0.0

    def is_ready(self) -> bool:
        return not self.health.problem()

    def submit(
        self, session: Session, observation: Any, finish: Callable[[Outcome], object], **options: Any
    ) -> None:
        """`finish` is called on the event loop. The options are those of `Job`."""
        self._last_job = perf_counter()
        if realtime.garbage_is_due():
            self._loop.call_later(LAUNCH_SECONDS, realtime.collect_garbage)
        job = Job(session, observation, lambda outcome: self._loop.call_soon(finish, outcome), **options)
        self.scheduler.submit(job)

    def ask(
        self, session: Session, observation: Any, first: Callable[[Outcome], object] | None = None
    ) -> asyncio.Future[Outcome]:
        """`first` gets the outcome one turn of the loop before whoever awaits it."""
        answer: asyncio.Future[Outcome] = self._loop.create_future()

        def finish(outcome: Outcome) -> None:
            try:
                if first:
                    first(outcome)
            finally:
                if not answer.done():
                    answer.set_result(outcome)

        self.submit(session, observation, finish)
        return answer

    def count(self, chunk: Chunk, timing: Mapping[str, float], age: float = 0) -> None:
        """`timing` is `Chunk.timing`'s, once the chunk is sent. `age` is the observation's, on arrival."""
        self.metrics.observe(**timing)
        self.metrics.observation_age.observe(age + timing["total"])
        if chunk.far_state:
            self.metrics.far_states.inc()
        if chunk.motion.prefix:
            self.metrics.guided.inc()
        if chunk.motion.guess is not None:
            self.metrics.warm.inc()
        for kind, values in chunk.limited.items():
            self.metrics.limited[kind].inc(values)

    async def watch(self) -> None:
        """Until cancelled: logs changes of health, rechecks a doubted engine, and tidies up while idle."""
        problem: str | None = None
        recheck: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            was, problem = problem, self.health.problem()
            if problem and not was:
                log.error("Not ready: %s", problem)
            elif was and not problem:
                log.info("Ready again")
            if self.health.in_doubt and (not recheck or recheck.done()):
                recheck = asyncio.create_task(self._recheck())
            if perf_counter() - self._last_job > WATCH_SECONDS:
                realtime.collect_garbage()

    async def _recheck(self) -> None:
        outcome = await self.ask(Session(), self.policy.sample)
        if isinstance(outcome, Refusal):
            self.health.failed(RuntimeError(f"on the observation of the warm-up: {outcome.message}"))
