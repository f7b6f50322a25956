"""Made-up observations that fit a server's metadata, for warm-up, the demo and benchmarks."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def sample_observation(
    inputs: Mapping[str, Any],
    seed: int,
    prompt: str = "pick up the cup",
    frame: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """`frame` is a height and width to use instead of the model's own."""
    random = np.random.default_rng(seed)
    observation: dict[str, Any] = {"prompt": prompt}
    for key, array in inputs.items():
        if array["dtype"] == "uint8":
            observation[key] = random.integers(0, 256, (*frame, 3) if frame else array["shape"], np.uint8)
        else:
            observation[key] = random.uniform(-1, 1, array["shape"]).astype(array["dtype"])
    return observation
