"""Two sets of action chunks, joint by joint, in the robot's units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qi_models.interface import Floats, Signature
from qi_server.robots import describe_actions

TOLERANCES = {"fp32": 0.001, "bf16": 0.03, "fp16": 0.03}
"""As a share of half of a joint's range in training."""
COARSE_TOLERANCE = 0.1
"""For 8-bit weights."""
ROUNDING = 1e-5
"""In the robot's units. It is all that a joint without a range is allowed."""


def tolerance_for(*precisions: str) -> float:
    return max(TOLERANCES.get(precision, COARSE_TOLERANCE) for precision in precisions)


def half_ranges(signature: Signature) -> Floats:
    ranges = signature.action_range or ((-1.0, 1.0),) * signature.action_dim
    return np.array([(high - low) / 2 for low, high in ranges])


def worst_chunk(actions: Floats, expected: Floats) -> Floats:
    """For each joint, the root mean square difference over the chunk in which it is largest."""
    return np.sqrt(np.square(actions - expected).mean(1)).max(0)


@dataclass(frozen=True)
class Comparison:
    title: str
    signature: Signature
    error: Floats
    largest: Floats
    """Of any one action."""
    limit: Floats
    note: str = ""
    inputs_differ: bool = False
    is_judged: bool = True

    @classmethod
    def of(
        cls, title: str, signature: Signature, actions: Floats, expected: Floats, tolerance: float
    ) -> "Comparison":
        """Both are [calls, horizon, joints]."""
        limit = tolerance * half_ranges(signature) + ROUNDING
        return cls(
            title, signature, worst_chunk(actions, expected), abs(actions - expected).max((0, 1)), limit
        )

    @property
    def passed(self) -> bool:
        return not self.inputs_differ and bool((self.error <= self.limit).all())

    def noting(self, note: str) -> "Comparison":
        return replace(self, note=note)

    def joints(self) -> list[dict[str, Any]]:
        """NaN and infinity are None, as JSON has neither."""
        figures = {"error": self.error, "largest": self.largest, "limit": self.limit}
        return [
            {"joint": name, "unit": unit, "passed": bool(self.error[index] <= self.limit[index])}
            | {key: float(row[index]) if np.isfinite(row[index]) else None for key, row in figures.items()}
            for index, (name, unit) in enumerate(describe_actions(self.signature))
        ]

    def worst(self) -> str:
        index = int((self.error / self.limit).argmax())
        name, unit = describe_actions(self.signature)[index]
        error = f"{self.error[index]:.2g} {unit or ''}".strip()
        return f"joint {name} is off by {error}, where {self.limit[index]:.2g} is allowed"
