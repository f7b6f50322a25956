"""Checks of single values that came from a client."""

from typing import Any

import numpy as np

from qi_models.errors import RequestError
from qi_models.interface import Floats

FLOAT32_MAX = float(np.finfo(np.float32).max)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    if isinstance(value, int | float | np.number):
        return str(value)
    return "nothing" if value is None else type(value).__name__


def read_count(key: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise RequestError(f"{key}: got {describe(value)}, expected a whole number, 0 or more")
    return int(value)


def read_seconds(key: str, milliseconds: Any) -> float:
    if type(milliseconds) not in (int, float) or not 0 <= milliseconds <= FLOAT32_MAX:
        raise RequestError(f"{key}: got {describe(milliseconds)}, expected a finite number, 0 or more")
    return milliseconds / 1e3


def read_numbers(key: str, value: Any, shape: tuple[int, ...]) -> Floats:
    # numpy would widen every number in a list to the length of a text among them.
    if isinstance(value, (list, tuple)) and not _holds_numbers(value, len(shape)):
        raise RequestError(f"{key}: got a list of something else, expected numbers of shape {list(shape)}")
    try:
        array = np.asarray(value)
    except ValueError:
        raise RequestError(f"{key}: got a ragged list, expected numbers of shape {list(shape)}") from None
    if not array.ndim:
        array = array.reshape(1)
    if array.dtype.kind not in "fiu" or array.shape != shape:
        came = array if isinstance(value, list | tuple) else value
        raise RequestError(f"{key}: got {describe(came)}, expected numbers of shape {list(shape)}")
    array = array.astype(np.float64)
    if np.count_nonzero(np.abs(array) <= FLOAT32_MAX) < array.size:
        raise RequestError(f"{key}: got NaN or infinity, expected finite numbers")
    return array


def _holds_numbers(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple):
        return depth > 0 and all(_holds_numbers(item, depth - 1) for item in value)
    return np.asarray(value).dtype.kind in "fiu"
