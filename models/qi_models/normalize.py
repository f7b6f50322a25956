"""Between the robot's units and the model's. The arithmetic keeps the training stack's type and order,
because a last-digit difference can move a state into the next bin."""

import logging
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.interface import Floats, Ranges

log = logging.getLogger(__name__)

Values = TypeVar("Values", Floats, Tensor)
USUAL_DEVIATIONS = 2.33
"""Either side of the mean, this spans what the 1% and 99% quantiles of a normal distribution do."""


@dataclass(frozen=True)
class Normalizer:
    origin: Floats
    divisor: Floats
    multiplier: Floats
    centered: bool = False
    """Map the range to [-1, 1] rather than [0, 1]."""
    is_identity: bool = False

    @classmethod
    def identity(cls, dim: int, dtype: DTypeLike = np.float64) -> "Normalizer":
        return cls(np.zeros(dim, dtype), np.ones(dim, dtype), np.ones(dim, dtype), is_identity=True)

    @property
    def usual(self) -> Ranges:
        reach = np.ones_like(self.origin) * (1 if self.centered else USUAL_DEVIATIONS)
        ends = zip(self.restore(-reach).tolist(), self.restore(reach).tolist(), strict=True)
        return () if self.is_identity else tuple(ends)

    def holding_constants(self, name: str, constant: NDArray[np.bool_]) -> "Normalizer":
        """A joint that never moved in training is read and commanded as its value then.

        The training stacks divide by their epsilon there, which turns sensor noise into inputs of thousands.
        """
        if not constant.any():
            return self
        log.warning(
            "%s: joints %s never moved in training, so the model holds them at %s",
            name,
            np.flatnonzero(constant).tolist(),
            ", ".join(f"{value:g}" for value in self.origin[constant]),
        )
        divisor, multiplier = np.where(constant, np.inf, self.divisor), np.where(constant, 0, self.multiplier)
        return replace(self, divisor=divisor, multiplier=multiplier)

    def on(self, device: torch.device) -> "Normalizer":
        """The same arithmetic, for tensors there."""
        names = ("origin", "divisor", "multiplier")
        tensors: dict[str, Any] = {name: torch.tensor(getattr(self, name), device=device) for name in names}
        return replace(self, **tensors)

    def normalize(self, values: Values) -> Values:
        cast: Any = values.astype if isinstance(values, np.ndarray) else values.to
        scaled = (cast(self.origin.dtype) - self.origin) / self.divisor
        return scaled * 2 - 1 if self.centered else scaled

    def restore(self, values: Values) -> Values:
        scaled: Any = (values + 1) / 2 if self.centered else values
        return scaled * self.multiplier + self.origin


def check_statistics(name: str, origin: Floats, other: Floats, is_range: bool) -> None:
    """`other` is the range's upper end, or the standard deviation."""
    if origin.ndim != 1 or not origin.size or origin.shape != other.shape:
        raise LoadError(f"the statistics of {name} have shapes {list(origin.shape)} and {list(other.shape)}")
    if not (np.isfinite(origin).all() and np.isfinite(other).all()):
        raise LoadError(f"the statistics of {name} hold NaN or infinity")
    if (other < (origin if is_range else 0)).any():
        raise LoadError(f"the statistics of {name} have a negative spread")
