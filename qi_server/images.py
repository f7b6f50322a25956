"""Checking and decoding camera frames."""

import io
from typing import Any

import numpy as np
import PIL.Image

from qi_kernels.frames import MAX_FRAME_BYTES
from qi_models.errors import RequestError
from qi_models.interface import Image
from qi_server.fields import describe

MIN_SIDE, MAX_SIDE, MAX_ASPECT = 8, 4096, 16


def read_image(key: str, value: Any) -> Image:
    """As HWC."""
    if isinstance(value, bytes):
        return _decode(key, value)
    image = value if isinstance(value, np.ndarray) or not hasattr(value, "__array__") else np.asarray(value)
    if not isinstance(image, np.ndarray) or image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]):
        raise RequestError(f"{key}: got {describe(image)}, expected an RGB image as HWC, CHW, JPEG or PNG")
    is_float = image.dtype.kind == "f"
    if not is_float and image.dtype.char != "B":
        raise RequestError(f"{key}: got {describe(image)}, expected uint8, or float in [0, 1]")
    if image.shape[0] == 3:
        image = image.transpose(1, 2, 0)
    _check_size(key, image.shape[0], image.shape[1], 4 if is_float else 1)
    if is_float and not 0 <= image.min() <= image.max() <= 1:
        raise RequestError(
            f"{key}: got floats from {image.min():g} to {image.max():g}, expected finite ones in [0, 1]"
        )
    return image


def _decode(key: str, data: bytes) -> Image:
    try:
        with PIL.Image.open(io.BytesIO(data), formats=("JPEG", "PNG")) as image:
            _check_size(key, image.height, image.width, 1)
            if image.mode not in ("RGB", "RGBA", "P", "L"):
                raise RequestError(f"{key}: got a {image.format} in mode {image.mode}, expected 8-bit RGB")
            return np.asarray(image.convert("RGB"))
    except RequestError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise RequestError(f"{key}: {error}", "too_large") from error
    except Exception as error:  # Pillow has no one type for a damaged file.
        raise RequestError(f"{key}: got {len(data)} bytes that are not a whole JPEG or PNG") from error


def _check_size(key: str, height: int, width: int, itemsize: int) -> None:
    short, long = (height, width) if height < width else (width, height)
    if long > MAX_SIDE or height * width * 3 * itemsize > MAX_FRAME_BYTES:
        raise RequestError(
            f"{key}: got {width}x{height}, and the limit is 3840x2160 as uint8, 1920x1080 as float",
            "too_large",
        )
    if short < MIN_SIDE or long > MAX_ASPECT * short:
        raise RequestError(
            f"{key}: got {width}x{height}, expected sides of {MIN_SIDE} or more, within {MAX_ASPECT}:1"
        )
