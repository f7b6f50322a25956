"""The training stacks' image filters, as tables that `Ops.patchify` applies."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from qi_kernels.frames import PRECISION_BITS
from qi_models.interface import Floats

Filter = Callable[[int, int], tuple[NDArray[np.int64], Floats]]
"""From a source and a target length to each target pixel's first source pixel, and its weights from there."""


def pillow_bilinear(source: int, target: int) -> tuple[NDArray[np.int64], Floats]:
    """A triangle as wide as the reduction, with weights rounded to Pillow's fixed point."""
    scale = source / target
    support = max(scale, 1.0)
    centers = (np.arange(target) + 0.5) * scale
    first = np.maximum(centers - support + 0.5, 0).astype(np.int64)
    end = np.minimum(centers + support + 0.5, source).astype(np.int64)
    sources = first[:, None] + np.arange((end - first).max())
    distances = np.abs((sources - centers[:, None] + 0.5) * (1 / support))
    weights = np.maximum(1 - distances, 0) * (sources < end[:, None])
    weights /= weights.cumsum(1)[:, -1:]
    return first, np.floor(weights * 2**PRECISION_BITS + 0.5) / 2**PRECISION_BITS


def torch_bilinear(source: int, target: int) -> tuple[NDArray[np.int64], Floats]:
    """The two nearest pixels, with no antialiasing, from float32 coordinates."""
    scale = float(np.float32(source) / np.float32(target))
    positions = np.maximum((np.arange(target) + 0.5) * scale - 0.5, 0).astype(np.float32)
    first = positions.astype(np.int64)
    fractions = np.where(first < source - 1, positions - first, 0)
    return first, np.stack([1 - fractions, fractions], 1)


@lru_cache(maxsize=32)
def letterbox(
    height: int, width: int, side: int, filter: Filter, centered: bool = True
) -> NDArray[np.float32]:
    """Fit into a square: centred, the odd pixel of padding last, or bottom right. See `Frame.filters`."""
    ratio = max(width / side, height / side)
    axes = [filter(length, int(length / ratio)) for length in (height, width)]
    table = np.zeros((2, side, 1 + max(weights.shape[1] for _, weights in axes)), np.float32)
    table[..., 0] = -1
    for rows, (first, weights) in zip(table, axes, strict=True):
        picture = rows[(side - len(first)) // (2 if centered else 1) :][: len(first)]
        picture[:, 0], picture[:, 1 : 1 + weights.shape[1]] = first, weights
    return table[..., : 1 + np.flatnonzero(table.any((0, 1)))[-1]].copy()
