"""The one picture that the policy sees: the wrist's view above the two outside ones, at half its size."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from qi_models.errors import RequestError
from qi_models.interface import Image
from qi_models.resize import as_bytes

VIEWS, WHOLE = ("wrist", "left", "right"), "picture"
Pixels = NDArray[np.uint8]


def make_picture(images: Sequence[Image], size: tuple[int, int]) -> Pixels:
    """From the three views, or from a picture that the client has made of them."""
    picture, *outside = map(as_bytes, images)
    if outside:
        height, width = picture.shape[:2]
        if min(height, width) < 2:
            raise RequestError(f"the wrist's frame: got {height}x{width} pixels, expected at least 2x2")
        widths = (width // 2, width - width // 2)
        below = [_resize(view, (height // 2, part)) for view, part in zip(outside, widths, strict=True)]
        picture = np.concatenate([picture, np.concatenate(below, 1)])
    return _resize(picture, size)


def _resize(image: Pixels, size: tuple[int, int]) -> Pixels:
    """On the host, by the call that NVIDIA's server makes. It rounds down, so any other order of the same
    sums would leave flat areas a level apart."""
    if image.shape[:2] == size:
        return image
    pixels = torch.from_numpy(np.array(image, np.float32, order="C")).permute(2, 0, 1).unsqueeze(0)
    resized: Pixels = (
        F.interpolate(pixels, size, mode="bilinear")[0].permute(1, 2, 0).numpy().astype(np.uint8)
    )
    return resized
