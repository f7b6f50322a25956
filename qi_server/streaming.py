"""Qi's own protocol: observations come at the client's pace, and each gets one tagged answer."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.fields import describe, read_count, read_seconds
from qi_server.jobs import Dropped, Outcome, Refusal
from qi_server.policy import NO_FRAMES
from qi_server.service import Service

FIELDS = {"observe": {"id", "observation", "deadline_ms", "age_ms", "tick", "frames"}, "reset": {"seed"}}
TIMING_NAMES = {"gpu": "infer_ms"}


class Arrival(NamedTuple):
    received: float
    decoded: float
    age: float
    for_frames: Mapping[str, Any] | None
    """The observation, if its frames are wanted."""


class Stream:
    """One client's, whatever carries it. Use it in a `with` block."""

    def __init__(self, service: Service, send: Callable[[dict[str, Any]], None]) -> None:
        """`send` must not wait."""
        self._service, self._metrics, self._send = service, service.metrics, send
        self._session, self._has_answered = service.new_session(), asyncio.Event()
        self._prompt: dict[str, Any] = {}
        self._unanswered: dict[int, Arrival] = {}
        self._last_id = -1

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._unanswered.clear()
        self._service.scheduler.end(self._session)

    async def answered(self) -> None:
        """Waits until every observation has had its answer."""
        while self._unanswered:
            self._has_answered.clear()
            await self._has_answered.wait()

    def read(self, decode: Callable[[], Any]) -> None:
        received, id = perf_counter(), None
        try:
            message = decode()
            if not isinstance(message, dict):
                raise RequestError(f"the message: got {describe(message)}, expected a map", "malformed")
            fields = {key: value for key, value in message.items() if value is not None}
            kind = fields.pop("type", None)
            if not isinstance(kind, str) or kind not in FIELDS:
                raise RequestError("type: expected observe or reset", "malformed")
            if kind == "observe":
                id = read_count("id", fields.get("id"))
            if unknown := fields.keys() - FIELDS[kind]:
                raise RequestError(f"{unknown.pop()!r:.80}: {kind} has no such field", "malformed")
            if id is None:
                self._reset(read_count("seed", fields["seed"]) if "seed" in fields else None)
                return
            self._observe(id, fields, received)
        except RequestError as error:
            self._prompt = {}  # The message may have held a new task, so the old one cannot go on.
            self._refuse(id, Refusal.of(error))
        self._metrics.requests.inc()

    def _observe(self, id: int, fields: Mapping[str, Any], received: float) -> None:
        if id <= self._last_id:
            raise RequestError(f"id: got {id} after {self._last_id}, expected ids to rise")
        self._last_id, observation = id, fields.get("observation")
        if not isinstance(observation, dict):
            raise RequestError(f"observation: got {describe(observation)}, expected a map", "malformed")
        # Kept on arrival: a new task holds even if the observation that brought it is dropped.
        self._prompt = wire.prompt_fields(observation) or self._prompt
        options: dict[str, Any] = {}
        if (deadline_ms := fields.get("deadline_ms", self._service.settings.deadline_ms)) is not None:
            options["deadline"] = received + read_seconds("deadline_ms", deadline_ms)
        if "tick" in fields:
            options["tick"] = read_count("tick", fields["tick"])
            read_count("inference_delay", observation.get("inference_delay"))
            if given := [
                key for key in ("committed_actions", "last_action") if observation.get(key) is not None
            ]:
                raise RequestError(f"tick and {given[0]}: both came, expected one")
        age = read_seconds("age_ms", fields.get("age_ms", 0))
        if not isinstance(frames := fields.get("frames", False), bool):
            raise RequestError(f"frames: got {describe(frames)}, expected true or false")
        if frames and not self._service.policy.frames:
            raise RequestError(NO_FRAMES)
        observation = observation | self._prompt
        self._unanswered[id] = Arrival(received, perf_counter(), age, observation if frames else None)
        self._service.submit(self._session, observation, partial(self._answer, id), **options)

    def _reset(self, seed: int | None) -> None:
        self._service.scheduler.end(self._session)
        for id in list(self._unanswered):
            self._answer(id, Dropped("reset"))
        self._session, self._prompt = self._service.new_session(seed), {}
        self._send({"type": "reset"})

    def _answer(self, id: int, outcome: Outcome) -> None:
        if not (arrival := self._unanswered.pop(id, None)):
            return
        self._has_answered.set()
        if isinstance(outcome, Refusal):
            self._refuse(id, outcome)
        elif not isinstance(outcome, Dropped):
            seconds = outcome.timing(arrival.received, arrival.decoded)
            timing = {TIMING_NAMES.get(stage, f"{stage}_ms"): 1e3 * took for stage, took in seconds.items()}
            fields = outcome.reply()
            del fields["policy_timing"]
            self._send({"type": "chunk", "id": id, "timing": timing, **fields})
            self._service.count(outcome, seconds, arrival.age)
            if arrival.for_frames:
                self._service.frames.predict(
                    self._session, arrival.for_frames, partial(self._send_frames, id)
                )
        elif outcome.reason != "stopping":
            self._metrics.dropped[outcome.reason].inc()
            self._send({"type": "dropped", "id": id, "reason": outcome.reason})

    def _send_frames(self, id: int, fields: dict[str, Any]) -> None:
        self._send({"type": "frames", "id": id, **fields})

    def _refuse(self, id: int | None, refusal: Refusal) -> None:
        self._metrics.errors[refusal.cause].inc()
        self._send({"type": "error", "id": id, **refusal._asdict()})
