"""What an observation says of the motion under way, which the new chunk has to continue."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qi_models.errors import RequestError
from qi_models.interface import Floats, Model
from qi_models.sampler import Prefix
from qi_server.fields import describe, read_count, read_numbers
from qi_server.settings import PolicySettings

LEROBOT_MAX_GUIDANCE = 10.0


class Motion(NamedTuple):
    prefix: Prefix | None = None
    last_action: Floats | None = None


class MotionReader:
    def __init__(self, model: Model, settings: PolicySettings) -> None:
        signature = model.processor.signature
        self._horizon, self._action_dim = signature.noise_shape[0], signature.action_dim
        self._settings, self.clamps = settings, model.processor.trained_delay > 0
        self.max_delay = model.processor.trained_delay or self._horizon - 1
        # With a gain above the number of steps, one step carries the actions past the committed ones.
        self._max_guidance = settings.rtc_max_guidance or min(LEROBOT_MAX_GUIDANCE, model.steps)

    def read(self, observation: Mapping[str, Any]) -> Motion:
        if observation.get("prev_chunk_left_over") is not None:
            raise RequestError("prev_chunk_left_over: send committed_actions instead, in the robot's units")
        last = observation.get("last_action")
        return Motion(
            self._prefix(observation),
            None if last is None else read_numbers("last_action", last, (self._action_dim,)),
        )

    def _prefix(self, observation: Mapping[str, Any]) -> Prefix | None:
        if (committed := observation.get("committed_actions")) is None:
            return None
        is_table = isinstance(committed, list | tuple) or getattr(committed, "ndim", 0) == 2
        if not is_table or len(committed) > self._horizon:
            raise RequestError(
                f"committed_actions: got {describe(committed)}, "
                f"expected at most {self._horizon} rows of {self._action_dim} numbers"
            )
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
        if not len(committed):
            return None
        actions = read_numbers("committed_actions", committed, (len(committed), self._action_dim))
        end = observation.get("execution_horizon")
        end = max(self._settings.rtc_execution_horizon, delay) if end is None else end
        actions = actions[: delay if self.clamps else read_count("execution_horizon", end)]
        return Prefix(actions, min(delay, len(actions)), self._settings.rtc_schedule, self._max_guidance)


class Plan(NamedTuple):
    """A chunk that a connection was sent. Its first action is number `tick` of the episode."""

    tick: int
    actions: Floats

    def at(self, tick: int) -> dict[str, Floats]:
        """The fields of an observation made after `tick` actions were played."""
        played = tick - self.tick
        if played < 0:
            raise RequestError(f"tick: got {tick} after {self.tick}; send a reset to start again")
        fields = {"committed_actions": self.actions[played:]}
        return (
            fields | {"last_action": self.actions[played - 1]} if 0 < played <= len(self.actions) else fields
        )
