"""What a transport hands to the scheduler, and what comes of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from qi_models.errors import RequestError
from qi_server.calls import Chunk
from qi_server.motion import Plan
from qi_server.noise import Noise
from qi_server.turns import Place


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
class Session(Place):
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
