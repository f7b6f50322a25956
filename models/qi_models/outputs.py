"""Getting a network's output, and telling how far it is from another."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from qi_models.interface import Floats, Stage


def run_stages(stages: Iterable[Stage], value: Tensor) -> Tensor:
    for stage in stages:
        value = stage(value)
    return value


def relative_error(outputs: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))
