"""A call to a policy, before and after its network has run."""

from collections import Counter
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

from qi_models.interface import Floats, Observation, Variant
from qi_server.staging import Slot


class Request(NamedTuple):
    """Checked, encoded and written to its slot, which took `seconds`."""

    message: Mapping[str, Any]
    observation: Observation
    variant: Variant
    slot: Slot
    seconds: float


class Chunk(NamedTuple):
    actions: Floats
    guided: bool
    limited: Counter[str]
    far_state: bool
    launched: float
    """When the network started. The fields below are seconds."""
    preprocess: float
    gpu: float
    postprocess: float

    def reply(self) -> dict[str, Any]:
        stages = {"preprocess_ms": self.preprocess, "infer_ms": self.gpu, "postprocess_ms": self.postprocess}
        return {"actions": self.actions, "policy_timing": {name: 1e3 * took for name, took in stages.items()}}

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
