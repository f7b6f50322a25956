"""GR00T's resize, crop and resize, and then Qwen3-VL's own resize to whole tokens.

Each rounds to 8 bits in its library's own way, so they run on the host, in those libraries.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from qi_kernels.frames import Frame
from qi_models.extras import needing_extra
from qi_models.groot.config import Images
from qi_models.interface import Image
from qi_models.layers.qwen_vision import MERGE, Grid
from qi_models.resize import Size

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Resizer:
    config: Images
    patch: int
    least_pixels: int

    def __post_init__(self) -> None:
        if self.config.use_albumentations:
            with needing_extra("groot", "this checkpoint's resize"):
                import_module("cv2")

    def grid(self, size: Size) -> Grid:
        (height, width), unit = self._plan(size)[2], MERGE * self.patch
        grid = Grid(round(height / unit), round(width / unit))
        if grid.rows * grid.columns * unit**2 >= self.least_pixels:
            return grid
        growth = math.sqrt(self.least_pixels / (height * width))
        return Grid(math.ceil(height * growth / unit), math.ceil(width * growth / unit))

    def frame(self, image: Image) -> Frame:
        size, resize = (image.shape[0], image.shape[1]), _area if self.config.use_albumentations else _bicubic
        pixels = (image.astype(np.float32) * 255).astype(np.uint8) if image.dtype.kind == "f" else image
        if self.config.letter_box_transform:
            gaps = (max(size) - length for length in size)
            pixels = np.pad(pixels, [*((gap // 2, gap - gap // 2) for gap in gaps), (0, 0)])
        (first, crop, second), grid = self._plan(size), self.grid(size)
        top, left = ((whole - kept) // 2 for whole, kept in zip(first, crop, strict=True))
        pixels = resize(resize(pixels, first)[top : top + crop[0], left : left + crop[1]], second)
        return self.fit(pixels, grid)

    def fit(self, pixels: Image, grid: Grid) -> Frame:
        final = grid.size(self.patch)
        return Frame(_bicubic(pixels, final), _unfiltered(final))

    def _plan(self, size: Size) -> tuple[Size, Size, Size]:
        """The sizes after the first resize, the crop and the second resize."""
        config, (target, _) = self.config, self.config.image_target_size
        edge, size = config.shortest_image_edge or target, (1, 1) if config.letter_box_transform else size
        share = min(1, config.crop_fraction or (config.image_crop_size or (target,))[0] / target)
        if not config.use_albumentations:
            kept = max(1, round(edge * share))
            return (edge, edge), (kept, kept), config.image_target_size
        first = _with_edge(size, edge)
        crop = (max(1, int(first[0] * share)), max(1, int(first[1] * share)))
        return first, crop, _with_edge(crop, edge)


def _with_edge(size: Size, edge: int) -> Size:
    scale = edge / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _area(pixels: Pixels, size: Size) -> Pixels:
    cv2 = import_module("cv2")
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA)


def _bicubic(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    planes = torch.from_numpy(np.require(pixels, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size, mode="bicubic", antialias=True).permute(0, 2, 3, 1)[0].numpy()


@lru_cache
def _unfiltered(size: Size) -> NDArray[np.float32]:
    """See `Frame.filters`."""
    indices = np.arange(max(size))
    inside = indices < np.array(size)[:, None]
    return np.stack([np.where(inside, indices, -1), inside], 2).astype(np.float32)
