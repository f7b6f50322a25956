"""The training stacks' image filters, as tables that `Ops.patchify` applies."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from qi_kernels.frames import PRECISION_BITS
from qi_models.interface import Floats, Image

Size = tuple[int, int]
Taps = tuple[NDArray[np.int64], Floats]
Filter = Callable[[int, int], Taps]
"""From a source and a target length to each target pixel's first source pixel, and its weights from there."""


def as_bytes(image: Image) -> NDArray[np.uint8]:
    """Floats are cut, not rounded, as in the training stacks."""
    return (255 * image).astype(np.uint8) if image.dtype.kind == "f" else image


def as_pixels(image: Image, quantized: bool) -> Image:
    """In a type that a frame's buffer takes."""
    return as_bytes(image) if quantized or image.dtype.kind != "f" else image.astype(np.float32, copy=False)


def pillow_bilinear(source: int, target: int) -> Taps:
    return _pillow(source, target, 1, lambda distances: np.maximum(1 - distances, 0))


def pillow_bicubic(source: int, target: int) -> Taps:
    def keys(x: Floats) -> Floats:
        return np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5])

    return _pillow(source, target, 2, keys)


def _pillow(source: int, target: int, reach: int, kernel: Callable[[Floats], Floats]) -> Taps:
    """The kernel widens with the reduction. Its weights are rounded to Pillow's fixed point."""
    scale = source / target
    width = max(scale, 1.0)
    support = reach * width
    centers = (np.arange(target) + 0.5) * scale
    first = np.maximum(centers - support + 0.5, 0).astype(np.int64)
    end = np.minimum(centers + support + 0.5, source).astype(np.int64)
    sources = first[:, None] + np.arange((end - first).max())
    distances = np.abs((sources - centers[:, None] + 0.5) * (1 / width))
    weights = kernel(distances) * (sources < end[:, None])
    weights /= weights.cumsum(1)[:, -1:]
    return first, np.trunc(weights * 2**PRECISION_BITS + np.copysign(0.5, weights)) / 2**PRECISION_BITS


def torch_bilinear(source: int, target: int) -> Taps:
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
    return _table(axes, side, lambda padding: padding // 2 if centered else padding)


@lru_cache(maxsize=32)
def stretch(source: Size, target: Size, side: int, filter: Filter) -> NDArray[np.float32]:
    """To the top left of a square."""
    return _table(list(map(filter, source, target)), side, lambda padding: 0)


def _table(axes: list[Taps], side: int, before: Callable[[int], int]) -> NDArray[np.float32]:
    table = np.zeros((2, side, 1 + max(weights.shape[1] for _, weights in axes)), np.float32)
    table[..., 0] = -1
    for rows, (first, weights) in zip(table, axes, strict=True):
        picture = rows[before(side - len(first)) :][: len(first)]
        picture[:, 0], picture[:, 1 : 1 + weights.shape[1]] = first, weights
    return table[..., : 1 + np.flatnonzero(table.any((0, 1)))[-1]].copy()
