"""What an observation says of the motion under way, which the new chunk has to continue."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Floats, Model
from qi_models.sampler import Prefix
from qi_server.fields import describe, read_count, read_numbers
from qi_server.settings import PolicySettings

LEROBOT_MAX_GUIDANCE = 10.0
GUESSES = ("previous_actions", "committed_actions")


class Motion(NamedTuple):
    prefix: Prefix | None = None
    last_action: Floats | None = None
    guess: Floats | None = None
    """What a warm start begins from."""


class MotionReader:
    def __init__(self, model: Model, settings: PolicySettings) -> None:
        signature = model.processor.signature
        self._horizon, self._action_dim = signature.horizon, signature.action_dim
        self._settings, self.clamps = settings, model.processor.trained_delay > 0
        self.max_delay = model.processor.trained_delay or self._horizon - 1
        # With a gain above the number of steps, one step carries the actions past the committed ones.
        self._max_guidance = settings.rtc_max_guidance or min(LEROBOT_MAX_GUIDANCE, model.steps)
        self._continues = model.continues
        self.chunking = "none" if not model.continues else "clamping" if self.clamps else "guidance"
        if settings.warm_start and not model.continues:
            raise LoadError(f"warm_start: {model.family} cannot continue a chunk")
        if settings.warm_start and settings.warm_start >= self._horizon:
            raise LoadError(
                f"warm_start: {settings.warm_start} actions leave nothing of a chunk of {self._horizon}"
            )

    def read(self, observation: Mapping[str, Any]) -> Motion:
        if observation.get("prev_chunk_left_over") is not None:
            raise RequestError("prev_chunk_left_over: send committed_actions instead, in the robot's units")
        last = observation.get("last_action")
        return Motion(
            self._prefix(observation),
            None if last is None else read_numbers("last_action", last, (self._action_dim,)),
            self._guess(observation) if self._settings.warm_start else None,
        )

    def for_sampler(self, motion: Motion, noise: Floats) -> Prefix | None:
        """The guess fills the rows after the committed ones, and its last row those after itself."""
        if motion.guess is None:
            return motion.prefix
        held = motion.prefix or Prefix(motion.guess[:0], 0, "zeros", 0)
        rest = motion.guess.take(range(len(held.actions), self._horizon), 0, mode="clip")
        return held._replace(actions=np.concatenate([held.actions, rest]), noise=noise, guessed=len(rest))

    def remembered(self, plan: "Plan", observation: Mapping[str, Any], prompt: str) -> dict[str, Floats]:
        """The fields for a warm start, where the client does not say what is left of its chunk."""
        played = self._settings.warm_start
        if not played or prompt != plan.prompt or any(observation.get(key) is not None for key in GUESSES):
            return {}
        return {"previous_actions": plan.actions[played:]}

    def _guess(self, observation: Mapping[str, Any]) -> Floats | None:
        for key in GUESSES:
            if (rows := self._rows(key, observation.get(key))) is not None:
                return rows if len(rows) else None
        return None

    def _rows(self, key: str, rows: Any) -> Floats | None:
        if rows is None:
            return None
        is_table = isinstance(rows, list | tuple) or getattr(rows, "ndim", 0) == 2
        if not is_table or len(rows) > self._horizon:
            raise RequestError(
                f"{key}: got {describe(rows)}, "
                f"expected at most {self._horizon} rows of {self._action_dim} numbers"
            )
        return read_numbers(key, rows, (len(rows), self._action_dim)) if len(rows) else np.empty(0)

    def _prefix(self, observation: Mapping[str, Any]) -> Prefix | None:
        if (actions := self._rows("committed_actions", observation.get("committed_actions"))) is None:
            return None
        delay = read_count("inference_delay", observation.get("inference_delay"))
        if delay > self.max_delay:
            limit = (
                f"was trained for {self.max_delay}" if self.clamps else f"predicts {self._horizon} actions"
            )
            raise RequestError(
                f"inference_delay: it is {delay} ticks and the model {limit}, so real-time chunking "
                "cannot work; hold the robot still and ask without committed_actions",
                "delay_too_long",
            )
        if not len(actions) or not self._continues:
            return None
        end = observation.get("execution_horizon")
        end = max(self._settings.rtc_execution_horizon, delay) if end is None else end
        actions = actions[: delay if self.clamps else read_count("execution_horizon", end)]
        return Prefix(actions, min(delay, len(actions)), self._settings.rtc_schedule, self._max_guidance)


class Plan(NamedTuple):
    """A chunk that a connection was sent. Its first action is number `tick` of the episode, if it said so."""

    tick: int | None
    actions: Floats
    prompt: str

    def at(self, tick: int) -> dict[str, Floats]:
        """The fields of an observation made after `tick` actions were played."""
        if self.tick is None:
            return {}
        played = tick - self.tick
        if played < 0:
            raise RequestError(f"tick: got {tick} after {self.tick}; send a reset to start again")
        fields = {"committed_actions": self.actions[played:]}
        return (
            fields | {"last_action": self.actions[played - 1]} if 0 < played <= len(self.actions) else fields
        )
