"""Each frame is resized to a set size, and from there to whole tokens, both times by Pillow's bicubic filter.

Both run on the device: twelve large frames would keep the host for too long.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qi_kernels.frames import HEADER_BYTES, Canvas, Frame, FrameWriter, Placement, used_bytes
from qi_models.interface import Image
from qi_models.layers.qwen_vision import MERGE, Grid
from qi_models.resize import Size, pillow_bicubic, stretch
from qi_models.weights import Loader

FEWEST_TOKENS = 4


def fit_grid(size: Size, patch: int, most_pixels: float = math.inf) -> Grid:
    unit, area = MERGE * patch, math.prod(size)
    grid = Grid(*(round(length / unit) for length in size))
    if grid.tokens * unit**2 > most_pixels:
        return Grid(*(math.floor(length / math.sqrt(area / most_pixels) / unit) for length in size))
    if grid.tokens < FEWEST_TOKENS:
        growth = math.sqrt(FEWEST_TOKENS * unit**2 / area)
        return Grid(*(math.ceil(length * growth / unit) for length in size))
    return grid


class Group(NamedTuple):
    """Frames of one size, which follow one another in a call."""

    first: int
    views: int
    size: Size
    """After the first resize."""
    patch: int

    @property
    def grid(self) -> Grid:
        return fit_grid(self.size, self.patch)

    @property
    def canvas(self) -> Canvas:
        """Of the first resize."""
        return Canvas(math.ceil(max(self.size) / self.patch) * self.patch, self.patch, 0.0, quantized=True)

    def frame(self, image: Image) -> Frame:
        pixels = np.rint(255 * image).astype(np.uint8) if image.dtype.kind == "f" else image
        return Frame(
            pixels, stretch((pixels.shape[0], pixels.shape[1]), self.size, self.canvas.side, pillow_bicubic)
        )


class Patcher:
    """The first resize's pixels go into frame buffers of its own, from which the second reads them."""

    def __init__(self, load: Loader, group: Group) -> None:
        self.ops, self.group, self.canvas = load.ops, group, group.grid.canvas(group.patch, quantized=True)
        final, side = group.grid.size(group.patch), group.canvas.side
        self.is_whole = final == group.size
        if self.is_whole:
            return
        filters = stretch(group.size, final, self.canvas.side, pillow_bicubic)
        frames = [Frame(np.zeros((side, side, 3), np.uint8), filters)] * group.views
        lane = np.zeros(used_bytes(frames), np.uint8)
        FrameWriter(lane).write(frames)
        start = Placement(*lane.view(np.int32)[: len(Placement._fields)].tolist()).pixels - HEADER_BYTES
        self.buffers = torch.from_numpy(lane).to(self.ops.device).repeat(load.batch, 1)
        pixels = self.buffers[:, HEADER_BYTES:].unflatten(1, (group.views, -1))[..., start:]
        blocks = pixels[..., : 3 * side**2].unflatten(2, (*[side // group.patch, group.patch] * 2, 3))
        self.as_patches = blocks.permute(0, 1, 2, 4, 6, 3, 5)

    def __call__(self, frames: Tensor) -> Tensor:
        group, batch = self.group, len(frames)
        patches = self.ops.patchify(frames, group.views, group.canvas, group.first)
        if self.is_whole:
            return patches
        # Even bf16 is fine enough to tell which of the 256 levels a value stands for.
        levels, target = patches[..., : 3 * group.patch**2].float() * 127.5 + 128, self.as_patches[:batch]
        target.copy_(levels.reshape(target.shape))
        return self.ops.patchify(self.buffers[:batch], group.views, self.canvas)
