"""What stands behind every transport: the scheduler, health and metrics. It lives on the event loop."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch

from qi_models.errors import RequestError
from qi_server import realtime
from qi_server.access import has_key
from qi_server.calls import Chunk
from qi_server.frame_service import FrameService
from qi_server.health import Health
from qi_server.jobs import Dropped, Job, Outcome, Refusal, Session
from qi_server.metrics import Metrics, Weights
from qi_server.noise import Noise
from qi_server.policy import Policy
from qi_server.polling import Poller
from qi_server.scheduler import Scheduler
from qi_server.settings import ServerSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
LAUNCH_SECONDS = 0.002
"""By then a call has reached the GPU, and Python has nothing to do until it ends."""
MIN_STALL_SECONDS, STALL_FACTOR = 5, 20


class Service:
    def __init__(self, policy: Policy, settings: ServerSettings) -> None:
        self.policy, self.settings = policy, settings
        self.metadata = policy.metadata | {"max_message_bytes": settings.max_message_bytes}
        self.health = Health(
            settings.stall_seconds or max(MIN_STALL_SECONDS, STALL_FACTOR * policy.warm_up_seconds)
        )
        poller, gpu_bytes = Poller(settings), torch.cuda.memory_reserved if policy.backend.gpu else lambda: 0
        self.metrics = Metrics(policy.metadata, gpu_bytes, poller.is_calm)
        self.metrics.registry.register(Weights(policy))
        self.metrics.ready.set_function(self.is_ready)
        if recorder := policy.recorder:
            self.metrics.unrecorded.set_function(lambda: recorder.lost)
        self.scheduler = Scheduler(policy, self.health, poller, self.metrics)
        self.frames, self._noise = FrameService(policy), Noise()
        self._loop, self._last_job, self._clients = asyncio.get_running_loop(), 0.0, 0
        self.metrics.clients.set_function(lambda: self._clients)

    def is_ready(self) -> bool:
        return not self.health.problem()

    def admit(self, authorizations: list[str] | None, origins: Sequence[str] = ()) -> Refusal | None:
        """Why a client may not come in, if so. `authorizations` is None for a protocol without a key."""
        # Qi serves no page, so every page is from another origin, whatever its name resolves to.
        if set(origins) - set(self.settings.allowed_origins):
            refusal = Refusal("origin", "This Origin is not in allowed_origins")
        elif authorizations is not None and not has_key(authorizations, self.settings):
            refusal = Refusal("unauthorized", "The key is missing or wrong; send Authorization: Api-Key KEY")
        elif self._clients >= (most := self.settings.max_connections):
            refusal = Refusal(
                "too_many_connections", f"The server has its {most} clients; see max_connections"
            )
        else:
            return None
        self.metrics.errors[refusal.cause].inc()
        return refusal

    @contextmanager
    def client(self) -> Iterator[None]:
        """Holds one of the `max_connections`."""
        self._clients += 1
        try:
            yield
        finally:
            self._clients -= 1

    def new_session(self, seed: int | None = None) -> Session:
        return Session(Noise(self.settings.seed if seed is None else seed))

    async def answer(self, session: Session, decode: Callable[[], Any]) -> Chunk | Refusal:
        """All of a request that has arrived whole, with its metrics."""
        received = perf_counter()
        try:
            observation = decode()
        except RequestError as error:
            return self.refuse(error)
        self.metrics.requests.inc()
        outcome = await self.ask(session, observation, partial(self.count_soon, received, perf_counter()))
        if isinstance(outcome, Dropped):
            return Refusal("unavailable", f"the observation was dropped: {outcome.reason}")
        return outcome

    async def answer_once(self, decode: Callable[[], Any]) -> Chunk | Refusal:
        """For a protocol that keeps nothing. Cancelling it drops the job."""
        # Seeding a generator for each call would add 0.15 ms.
        session = Session(self._noise) if self.settings.seed is None else self.new_session()
        try:
            return await self.answer(session, decode)
        finally:
            self.scheduler.end(session)

    def refuse(self, error: RequestError) -> Refusal:
        """Counts a request that never reached the scheduler."""
        self.metrics.requests.inc()
        self.metrics.errors[error.cause].inc()
        return Refusal.of(error)

    def count_soon(self, received: float, decoded: float, outcome: Outcome) -> None:
        """A chunk is counted after the loop's turn, in which it is sent."""
        if isinstance(outcome, Chunk):
            self._loop.call_soon(self.count, outcome, outcome.timing(received, decoded))
        elif isinstance(outcome, Refusal):
            self.metrics.errors[outcome.cause].inc()
        elif outcome.reason != "stopping":
            self.metrics.dropped[outcome.reason].inc()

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
            if not answer.done():
                answer.set_result(outcome)
            if first:
                first(outcome)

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
        if isinstance(outcome, Refusal) and self.health.in_doubt:
            self.health.failed(RuntimeError(f"on the observation of the warm-up: {outcome.message}"))
