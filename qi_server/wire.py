"""openpi's encoding: msgpack, with numpy arrays and scalars as tagged maps."""

import re
from typing import Any

import msgpack
import numpy as np

from qi_models.errors import RequestError

MAX_ITEMS = 2**16
"""In all the lists and maps of a message. A byte on the wire can cost sixty in memory."""
MAX_CONTAINER_ITEMS = 2**12
PLAIN_DTYPE = re.compile(r"[<>|=]?[biufSU]\d{1,7}")


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(data: bytes) -> Any:
    """Arrays are read-only views of `data`'s parts."""
    items = 0

    def count(container: Any) -> Any:
        nonlocal items
        items += 1 + len(container)
        if items > MAX_ITEMS:
            raise RequestError(f"the message has over {MAX_ITEMS} items; send numbers as arrays", "too_large")
        return _decode(container) if isinstance(container, dict) else container

    limits = {"max_array_len": MAX_CONTAINER_ITEMS, "max_map_len": MAX_CONTAINER_ITEMS, "max_ext_len": 0}
    try:
        return msgpack.unpackb(data, object_hook=count, list_hook=count, **limits)
    except RequestError:
        raise
    except (ValueError, msgpack.UnpackException) as error:
        reason = str(error) or type(error).__name__
        raise RequestError(f"the message is not valid msgpack: {reason:.200}", "malformed") from None


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and PLAIN_DTYPE.fullmatch(value.dtype.str):
        if isinstance(value, np.generic):
            return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
        return {
            b"__ndarray__": True,
            b"data": value.tobytes(),
            b"dtype": value.dtype.str,
            b"shape": value.shape,
        }
    raise TypeError(f"cannot send {getattr(value, 'dtype', type(value).__name__)}")


def _decode(fields: dict[Any, Any]) -> Any:
    for key, value in fields.items():
        if isinstance(value, _Fault):
            raise RequestError(f"{key!s:.80}: {value}", "malformed")
    if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
        return fields
    dtype, data, shape = fields.get(b"dtype"), fields.get(b"data"), fields.get(b"shape")
    if not isinstance(dtype, str) or not PLAIN_DTYPE.fullmatch(dtype):
        return _Fault(f"got dtype {dtype!r:.40}, expected numbers or text; object arrays are refused")
    try:
        if b"__ndarray__" not in fields:
            return np.dtype(dtype).type(data) if isinstance(data, int | float) and "S" not in dtype else data
        if not isinstance(shape, list) or min(shape, default=0) < 0:
            raise ValueError
        return np.frombuffer(data, dtype).reshape(shape)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return _Fault(f"got data that does not make dtype {dtype} and shape {shape!r:.80}")


class _Fault(Exception):
    """A bad array, returned rather than raised, so that it reaches the map that knows its name."""
