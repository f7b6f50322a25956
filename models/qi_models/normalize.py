"""Between the robot's units and the model's. The arithmetic keeps the training stack's type and order,
because a last-digit difference can move a state into the next bin."""

from dataclasses import dataclass

import numpy as np

from qi_models.errors import LoadError
from qi_models.interface import Floats


@dataclass(frozen=True)
class Normalizer:
    origin: Floats
    divisor: Floats
    multiplier: Floats
    centered: bool = False
    """Map the range to [-1, 1] rather than [0, 1]."""

    def normalize(self, values: Floats) -> Floats:
        scaled = (values.astype(self.origin.dtype) - self.origin) / self.divisor
        return scaled * 2 - 1 if self.centered else scaled

    def restore(self, values: Floats) -> Floats:
        return ((values + 1) / 2 if self.centered else values) * self.multiplier + self.origin


def check_statistics(name: str, origin: Floats, other: Floats, is_range: bool) -> None:
    """`other` is the range's upper end, or the standard deviation."""
    if origin.ndim != 1 or origin.shape != other.shape:
        raise LoadError(f"the statistics of {name} have shapes {list(origin.shape)} and {list(other.shape)}")
    if not (np.isfinite(origin).all() and np.isfinite(other).all()):
        raise LoadError(f"the statistics of {name} hold NaN or infinity")
    if (other < (origin if is_range else 0)).any():
        raise LoadError(f"the statistics of {name} have a negative spread")
