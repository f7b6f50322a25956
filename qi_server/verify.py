"""How far the served path is from plain fp32."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qi_kernels.ops import Ops
from qi_models.interface import Call, Floats
from qi_server.engine import Engine
from qi_server.policy import Policy


def encode(policy: Policy, observations: Sequence[Mapping[str, Any]]) -> list[Call]:
    return [policy.model.processor.encode(policy.reader.read(observation)) for observation in observations]


def run_calls(engine: Engine, calls: Sequence[Call]) -> Floats:
    """The normalised outputs."""
    outputs = []
    with engine.backend.active():
        for call in calls:
            engine.upload(call)
            outputs.append(engine.run(call.variant))
    return np.stack(outputs)


def plain_engine(policy: Policy, dtype: torch.dtype) -> Engine:
    """Plain torch on the checkpoint's own weights, read a layer at a time so that it fits beside the model."""
    backend = replace(policy.backend, ops=Ops(policy.backend.ops.device, dtype))
    with backend.active():
        network = policy.model.build(backend.ops, resident=False)
        return Engine(network, backend, len(policy.model.processor.signature.cameras))


def relative_error(outputs: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))
