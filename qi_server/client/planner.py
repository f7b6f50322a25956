"""When to ask for a chunk, and which of its actions to play. It has no socket and no clock of its own."""

import logging
import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Action = NDArray[np.float64]
DELAYS_KEPT, TIMINGS_KEPT = 10, 100


@dataclass(frozen=True)
class Pacing:
    rate_hz: float
    chunking: bool = True
    replan_ticks: int | None = None
    fade_ticks: int = 10
    max_age_s: float = 2.0
    max_late_s: float = 0.25

    def __post_init__(self) -> None:
        for name in ("rate_hz", "replan_ticks", "fade_ticks", "max_age_s", "max_late_s"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name}: got {value}, expected a finite number above 0")


class Report(NamedTuple):
    """The times are medians over the last chunks, and NaN before the first."""

    observation_ms: float
    transfer_ms: float
    queue_ms: float
    inference_ms: float
    wait_ms: float
    total_ms: float
    delay_ticks: int | None
    chunks: int
    actions: int
    stalls: int
    """Ticks without an action, after an episode's first."""
    expired: int
    """Chunks, or rests of chunks, that were too late to play."""
    limited: int
    """Actions that the step limit changed at a seam."""


class Asked(NamedTuple):
    id: int
    played: int
    observed: float
    sent: float


class Planner:
    def __init__(self, metadata: Mapping[str, Any], pacing: Pacing) -> None:
        self._pacing, self._horizon, self._max_delay = pacing, metadata["horizon"], metadata["max_delay"]
        self._step = np.array(metadata.get("action_step", np.inf))
        self._delays: deque[int] = deque(maxlen=DELAYS_KEPT)
        self._timings: deque[tuple[float, ...]] = deque(maxlen=TIMINGS_KEPT)
        self._counts: Counter[str] = Counter()
        self._is_warm = False
        self.reset()

    def reset(self) -> None:
        self._queue: deque[Action] = deque()
        self._due = 0.0
        """When the first of the queue is to be played."""
        self._last: Action | None = None
        self._played, self._played_at = 0, -math.inf
        self._asked: Asked | None = None

    def lose_connection(self) -> None:
        self._asked, self._is_warm = None, False

    @property
    def is_too_slow(self) -> bool:
        """Chunks cannot be joined, so each is played to its end, and the robot holds for the next."""
        return bool(self._delays) and self._delays[-1] > self._max_delay

    @property
    def chunks(self) -> int:
        return self._counts["chunks"]

    def wants_observation(self, now: float) -> bool:
        self._expire(now)
        if self._asked:
            return False
        if self.is_too_slow or not self._queue:
            return not self._queue
        # Early enough for an answer that takes twice as long as the slowest of late.
        latest = self._horizon - 2 * self._delay() - 1
        return self._horizon - len(self._queue) >= min(
            self._pacing.replan_ticks or self._horizon // 2, latest
        )

    def motion(self) -> dict[str, Any]:
        """The fields that this tick's observation gets."""
        fields: dict[str, Any] = {"last_action": self._last}
        if self._queue and self._pacing.chunking:
            delay = self._delay()
            fields["committed_actions"], fields["inference_delay"] = np.array(self._queue), delay
            fields["execution_horizon"] = delay + self._pacing.fade_ticks
        return fields

    def ask(self, id: int, observed: float, sent: float) -> None:
        self._asked = Asked(id, self._played, observed, sent)

    def hear(self, answer: Mapping[str, Any], arrived: float, now: float) -> bool:
        """False if nobody waits for this answer any longer."""
        if not (asked := self._asked) or answer["id"] not in (asked.id, None):
            return False
        self._asked = None
        if answer["type"] == "chunk":
            self._time(asked, answer["timing"], arrived, now)
            self._join(asked, answer["actions"], now)
        elif answer["type"] == "dropped":
            self._give_up()
        return True

    def play(self, now: float) -> Action | None:
        self._expire(now)
        if not self._queue:
            self._counts["stalls"] += self._played > 0
            return None
        planned = self._queue.popleft()
        action = self._within_step(self._last, planned)
        self._counts["limited"] += bool((action != planned).any())
        self._last, self._played_at = action, now
        self._played += 1
        self._due += 1 / self._pacing.rate_hz
        self._counts["actions"] += 1
        return action.copy()

    def upcoming(self) -> list[Action]:
        """What `play` will give, unless another chunk comes."""
        if np.isinf(self._step).all():
            return list(np.array(self._queue))
        actions, last = [], self._last
        for planned in self._queue:
            last = self._within_step(last, planned)
            actions.append(last.copy())
        return actions

    def report(self) -> Report:
        stages = zip(*self._timings or [(math.nan,) * 6], strict=True)
        values: list[Any] = [statistics.median(stage) for stage in stages]
        values.append(max(self._delays, default=None))
        return Report._make(values + [self._counts[name] for name in Report._fields[len(values) :]])

    def _within_step(self, last: Action | None, planned: Action) -> Action:
        return planned if last is None else planned.clip(last - self._step, last + self._step)

    def _delay(self) -> int:
        return min(max(self._delays, default=self._horizon // 2), self._max_delay)

    def _join(self, asked: Asked, actions: Action, now: float) -> None:
        """Skips what the robot played meanwhile, not what the clock suggests."""
        played, age, rate = self._played - asked.played, now - asked.observed, self._pacing.rate_hz
        # To a robot that has stood still, the observation is as true as it was.
        due = asked.observed + played / rate if played else now
        is_over = played and (played >= len(actions) or age * rate >= len(actions))
        if is_over or age > self._pacing.max_age_s or now > due + self._pacing.max_late_s:
            self._counts["expired"] += 1
        else:
            self._queue, self._due = deque(actions[played:]), due
            self._counts["chunks"] += 1

    def _expire(self, now: float) -> None:
        if self._queue and now > self._due + self._pacing.max_late_s:
            self._queue.clear()  # All of it: to skip ahead would be a jump.
            self._counts["expired"] += 1
        if not self._queue and now > self._played_at + self._pacing.max_age_s + self._pacing.max_late_s:
            self._last = None  # That is longer than any wait for a chunk, and the robot may have been moved.
        if self._asked and now > self._asked.observed + self._pacing.max_age_s:
            self._asked = None
            self._give_up()

    def _give_up(self) -> None:
        self._counts["expired"] += 1
        log.warning("No chunk came within max_age_s, %g s, of its observation", self._pacing.max_age_s)

    def _time(self, asked: Asked, server: Mapping[str, float], arrived: float, now: float) -> None:
        inference = server["preprocess_ms"] + server["infer_ms"] + server["postprocess_ms"]
        transfer = 1e3 * (arrived - asked.sent) - server["queue_ms"] - inference
        observation, wait = 1e3 * (asked.sent - asked.observed), 1e3 * (now - arrived)
        stages = (observation, transfer, server["queue_ms"], inference, wait)
        self._timings.append((*stages, sum(stages)))
        # A connection's first call says little about the others.
        was_too_slow, is_first, self._is_warm = self.is_too_slow, not self._is_warm, True
        if not is_first:
            self._delays.append(math.ceil((arrived - asked.observed) * self._pacing.rate_hz))
        if self.is_too_slow and not was_too_slow:
            log.warning(
                "A chunk takes %d ticks, and real-time chunking bridges %d: the robot holds between chunks",
                self._delays[-1],
                self._max_delay,
            )
