"""FastWAM sees one picture, with a tile for each camera."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.frames import MAX_TABLE_BYTES, Canvas, Frame
from qi_models.errors import LoadError, RequestError
from qi_models.fastwam.tensors import TOKEN_PIXELS
from qi_models.interface import Image
from qi_models.resize import as_pixels, pillow_bilinear
from qi_models.robot import Tile

PATCH = 16


@dataclass(frozen=True)
class Mosaic:
    tiles: tuple[Tile, ...]
    quantized: bool
    """Resize in 8 bits as Pillow does. Otherwise with the same filter in floats, as torch's antialiasing."""
    crops: bool = False
    """Keep a frame's proportions and cut off what overhangs. Otherwise stretch it."""

    def __post_init__(self) -> None:
        cover = np.zeros(self.size, int)
        for top, left, height, width in self.tiles:
            cover[top : top + height, left : left + width] += 1
        if (cover != 1).any() or any(side % TOKEN_PIXELS for side in self.size):
            raise LoadError(
                f"the cameras' tiles {[list(tile) for tile in self.tiles]} must fill a picture without "
                f"gap or overlap, and its sides must be multiples of {TOKEN_PIXELS}"
            )

    @property
    def size(self) -> tuple[int, int]:
        return max(t.top + t.height for t in self.tiles), max(t.left + t.width for t in self.tiles)

    @cached_property
    def canvas(self) -> Canvas:
        """Each frame is resized into the top left of such a square."""
        longest = max(max(tile.height, tile.width) for tile in self.tiles)
        return Canvas(longest + -longest % PATCH, PATCH, 0.0, self.quantized)

    def sources(self) -> Tensor:
        """For each value of the picture, [height, width, 3], its index in the output of `Ops.patchify`."""
        side = self.canvas.side
        patches = torch.arange(len(self.tiles) * 3 * side**2)
        squares = patches.view(-1, side // PATCH, side // PATCH, 3, PATCH, PATCH).permute(0, 1, 4, 2, 5, 3)
        picture = patches.new_empty(*self.size, 3)
        for (top, left, height, width), square in zip(self.tiles, squares, strict=True):
            picture[top : top + height, left : left + width] = square.reshape(side, side, 3)[:height, :width]
        return picture

    def frame(self, image: Image, tile: Tile) -> Frame:
        filters = _filters(image.shape[:2], (tile.height, tile.width), self.canvas.side, self.crops)
        return Frame(as_pixels(image, self.quantized), filters)


@lru_cache(maxsize=32)
def _filters(source: tuple[int, int], target: tuple[int, int], side: int, crops: bool) -> NDArray[np.float32]:
    scale = max(target[0] / source[0], target[1] / source[1])
    resized = [round(length * scale) for length in source] if crops else target
    axes = [pillow_bilinear(*lengths) for lengths in zip(source, resized, strict=True)]
    table = np.zeros((2, side, 1 + max(weights.shape[1] for _, weights in axes)), np.float32)
    if table.nbytes > MAX_TABLE_BYTES:
        raise RequestError(f"a frame of {source} pixels is too large for a tile of {target}", "too_large")
    table[..., 0] = -1
    for rows, (first, weights), length in zip(table, axes, target, strict=True):
        kept = np.arange(length) + (len(first) - length) // 2
        rows[:length, 0], rows[:length, 1 : 1 + weights.shape[1]] = first[kept], weights[kept]
    return table
