"""A call to a policy, before and after its network has run."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from qi_models.interface import Floats, Observation, Variant
from qi_server.engine import Warm
from qi_server.motion import Motion
from qi_server.noise import Noise
from qi_server.slots import FreeSlots
from qi_server.staging import Slot

NO_MOTION = Motion()


class Learning(Exception):
    """The prompt is new. Prepare the call again once `future` is done; if that fails, so has the call."""

    def __init__(self, future: Future[None]) -> None:
        self.future = future


@dataclass(slots=True)
class Request:
    """Checked, encoded and written to its slot, which took `seconds`. Leaving its block frees the slot."""

    message: Mapping[str, Any]
    observation: Observation
    variant: Variant
    noise: Noise
    slot: Slot
    free_slots: FreeSlots
    seconds: float
    motion: Motion = NO_MOTION
    is_steered: bool = False
    """Whether its motion has been read, which it must be to run."""

    def __enter__(self) -> "Request":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self.free_slots.put(self.slot)

    @property
    def can_go_ahead(self) -> bool:
        """Whether its frames can be uploaded while another call runs."""
        return self.slot in self.free_slots.large

    @property
    def is_warm(self) -> bool:
        return self.motion.guess is not None

    def can_join(self, other: "Request") -> bool:
        """A variant's last size is only a capacity, so the batch takes the largest."""
        is_alike = self.variant[:-1] == other.variant[:-1] and self.is_warm == other.is_warm
        return is_alike and self.slot.fits_lane and other.slot.fits_lane


class Flight(NamedTuple):
    """A batch whose network has been launched."""

    requests: Sequence[Request]
    variant: Variant | Warm
    far_states: list[bool]
    launched: float


class Chunk(NamedTuple):
    actions: Floats
    motion: Motion
    limited: dict[str, int]
    far_state: bool
    weights_version: int
    reasoning: str | None
    launched: float
    """When the network started. The fields below are seconds."""
    preprocess: float
    gpu: float
    postprocess: float

    def reply(self) -> dict[str, Any]:
        timing = {
            "preprocess_ms": 1e3 * self.preprocess,
            "infer_ms": 1e3 * self.gpu,
            "postprocess_ms": 1e3 * self.postprocess,
        }
        reply = {"actions": self.actions, "policy_timing": timing, "weights_version": self.weights_version}
        return reply if self.reasoning is None else reply | {"reasoning": self.reasoning}

    def timing(self, received: float, decoded: float) -> dict[str, float]:
        """Seconds in each stage, from the message's arrival until now."""
        return {
            "decode": decoded - received,
            "queue": self.launched - decoded - self.preprocess,
            "preprocess": self.preprocess,
            "gpu": self.gpu,
            "postprocess": self.postprocess,
            "total": perf_counter() - received,
        }
