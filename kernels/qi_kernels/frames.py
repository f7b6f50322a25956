"""Camera frames of any size, laid out in one fixed buffer, so that their size is data to a graph.

The buffer starts with a row of int32 fields for each frame. Each frame's filter table and pixels follow.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_FRAME_BYTES = 3840 * 2160 * 3
MAX_TABLE_BYTES = 2**18
HEADER_BYTES = 1024
ALIGNMENT = 64
SHARED_COPY_BYTES = 8 * 10**6
"""One core takes so long to copy more that waking others pays."""
_COPIERS = ThreadPoolExecutor(4, "qi-copy")
PRECISION_BITS = 22
"""The fixed point in which Pillow filters 8-bit images."""


class Frame(NamedTuple):
    pixels: NDArray[np.uint8] | NDArray[np.float32]
    """[height, width, 3], as uint8 or as float32 in [0, 1]."""
    filters: NDArray[np.float32]
    """[2, side, 1 + taps]: for each output row, then column, its first source index (-1: pad) and weights."""


class Placement(NamedTuple):
    """A frame's header row. Offsets and strides count elements, not bytes."""

    filters: int
    taps: int
    pixels: int
    row_stride: int
    column_stride: int
    channel_stride: int
    is_float: int


@dataclass(frozen=True)
class Canvas:
    """The square image that a model sees, in [-1, 1], cut into patches."""

    side: int
    patch: int
    pad: float
    quantized: bool
    """Round to 8 bits after each of the two passes, as Pillow does. Frames must then be uint8."""

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def patch_width(self) -> int:
        """A patch's values, with zeros after them up to a whole 16 bytes."""
        return _round_up(3 * self.patch**2, 8)


def buffer_bytes(frames: int) -> int:
    return HEADER_BYTES + frames * _round_up(MAX_FRAME_BYTES + MAX_TABLE_BYTES, ALIGNMENT)


def used_bytes(frames: Sequence[Frame]) -> int:
    return HEADER_BYTES + sum(_round_up(part.nbytes, ALIGNMENT) for frame in frames for part in frame)


class FrameWriter:
    """A robot's frames keep their size, so the headers and filters of the last call usually still hold."""

    def __init__(self, buffer: NDArray[np.uint8]) -> None:
        self._buffer, self._end = buffer, HEADER_BYTES
        self._formats: list[object] = []
        self._stored: list[Frame] = []

    def write(self, frames: Sequence[Frame]) -> int:
        """Returns the number of bytes used. A table of filters must never change once it is written."""
        formats: list[object] = [(p.shape, p.strides, p.dtype, id(filters)) for p, filters in frames]
        if formats != self._formats:
            self._formats, self._end = [], HEADER_BYTES
            # These keep the filters alive, so that their ids stay theirs.
            self._stored = [Frame(self._lay_out(*each), each[1].filters) for each in enumerate(frames)]
            self._formats = formats
        each = _COPIERS.map if self._end > SHARED_COPY_BYTES else map
        list(each(_copy, self._stored, frames))
        return self._end

    def _lay_out(self, index: int, frame: Frame) -> NDArray[Any]:
        """Writes all but the pixels, and returns their place."""
        pixels, filters = frame
        filters_at, table = self._reserve(filters)
        table[...] = filters
        # A planar frame stays planar: transposing it would take the host ten times as long as a copy.
        planar = abs(pixels.strides[2]) > abs(pixels.strides[0])
        pixels_at, stored = self._reserve(pixels.transpose(2, 0, 1) if planar else pixels)
        stored = stored.transpose(1, 2, 0) if planar else stored
        steps = (stride // pixels.itemsize for stride in stored.strides)
        header = self._buffer[:HEADER_BYTES].view(np.int32)[index * len(Placement._fields) :]
        fields = (filters_at, filters.shape[2] - 1, pixels_at, *steps, pixels.dtype == np.float32)
        header[: len(fields)] = fields
        return stored

    def _reserve(self, like: NDArray[Any]) -> tuple[int, NDArray[Any]]:
        start, self._end = self._end, _round_up(self._end + like.nbytes, ALIGNMENT)
        return start // like.itemsize, np.ndarray(like.shape, like.dtype, self._buffer, start)


def _copy(stored: Frame, frame: Frame) -> None:
    stored.pixels[...] = frame.pixels


def resize(buffer: Tensor, index: int, canvas: Canvas) -> Tensor:
    """The torch reference: one frame of the buffer as [side, side, 3]."""
    fields = len(Placement._fields)
    place = Placement(*buffer.view(torch.int32)[index * fields :][:fields].tolist())
    floats = buffer.view(torch.float32)
    table = floats[place.filters :][: 2 * canvas.side * (1 + place.taps)].view(2, canvas.side, -1)
    first, weights = table[..., 0].long(), table[..., 1:]
    sources = first[..., None] + torch.arange(place.taps, device=buffer.device)
    sources = torch.where(weights != 0, sources, 0)
    height, width = (sources.amax((1, 2)) + 1).tolist()
    strides = (place.row_stride, place.column_stride, place.channel_stride)
    image = (floats if place.is_float else buffer)[place.pixels :].as_strided((height, width, 3), strides)

    if canvas.quantized:
        weights = (weights * 2**PRECISION_BITS).int()
    image = image.permute(2, 0, 1)
    for axis in (1, 0):
        image = _filter_lines(image, sources[axis], weights[axis])
        if canvas.quantized:
            image = ((image + 2 ** (PRECISION_BITS - 1)) >> PRECISION_BITS).clamp(0, 255)
    image = image.permute(1, 2, 0) / (255 if canvas.quantized else 1)
    inside = (first[0, :, None] >= 0) & (first[1] >= 0)
    return torch.where(inside[..., None], image * 2 - 1, canvas.pad)


def _filter_lines(image: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """[3, kept, filtered] to [3, side, kept]. Transposing first lets each tap read whole lines."""
    lines = image.flatten(0, 1).T.contiguous()
    total = weights.new_zeros(len(weights), lines.shape[1])
    for source, weight in zip(sources.T, weights.T, strict=True):
        tap = lines.index_select(0, source).to(weights.dtype)
        if weights.is_floating_point() and not lines.is_floating_point():
            tap /= 255
        total += tap.mul_(weight[:, None])
    return total.unflatten(1, (3, -1)).transpose(0, 1)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
