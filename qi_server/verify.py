"""The plain path: torch's operations on the checkpoint's own weights, which the served path is held to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from qi_kernels.cpu import CpuOps
from qi_kernels.ops import Ops
from qi_models.interface import Call, Floats, Model
from qi_server.backend import Backend
from qi_server.engine import Engine

if TYPE_CHECKING:
    from qi_server.policy import Policy


def encode(policy: "Policy", observations: Sequence[Mapping[str, Any]]) -> list[Call]:
    """Calls whose outputs can be compared between precisions."""
    processor = policy.model.comparable.processor
    return [processor.encode(policy.reader.read(observation)) for observation in observations]


def run_calls(engine: Engine, calls: Sequence[Call]) -> Floats:
    """The normalised outputs."""
    outputs = []
    with engine.backend.active():
        for call in calls:
            engine.upload(call)
            outputs.append(engine.run(call.variant))
    return np.stack(outputs)


def build_plain(model: Model, served: Backend, dtype: torch.dtype, code: torch.dtype | None = None) -> Engine:
    """It reads the large networks a layer at a time, so that it fits beside the model."""
    backend = replace(served, ops=Ops(served.ops.device, dtype, code))
    with backend.active():
        network = model.build(backend.ops, resident=False)
        return Engine(network, backend, len(model.processor.signature.cameras))


def plain_engine(policy: "Policy", dtype: torch.dtype) -> Engine:
    return build_plain(policy.model, policy.backend, dtype)


def is_plain(backend: Backend) -> bool:
    """Whether only torch's own operations run, in fp32."""
    return type(backend.ops) in (Ops, CpuOps) and backend.precision == "fp32"
