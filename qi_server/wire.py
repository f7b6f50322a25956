"""openpi's encoding: msgpack, with numpy arrays and scalars as tagged maps."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from qi_models.errors import RequestError

STREAMING = "qi.stream.v1"
"""The WebSocket subprotocol that asks for streaming."""
PROMPT_KEYS = ("prompt", "task")
MAX_ITEMS = 2**16
"""In all the lists and maps of a message. A byte on the wire can cost sixty in memory."""
MAX_CONTAINER_ITEMS = 2**12
MAX_DIMENSIONS = 8
USUAL_DTYPES = {"|u1", "<f4", "<f8"}
PLAIN_KINDS = "biufSU"
PLAIN_DTYPE = re.compile(rf"[<>|=]?[{PLAIN_KINDS}][0-9]{{1,7}}")


def keep_freed_memory() -> None:
    """Without this, each copy of a message gets fresh pages, and faulting them in costs more than the copy.

    glibc keeps freed blocks for reuse up to the size of the largest one freed so far, at most 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def prompt_fields(observation: Mapping[str, Any]) -> dict[str, Any]:
    return {key: observation[key] for key in PROMPT_KEYS if observation.get(key) is not None}


class Packer:
    """Packs message after message into one buffer."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer(default=_encode, autoreset=False)

    def pack(self, message: Any) -> memoryview:
        """The view must be released before the next call."""
        self._packer.reset()
        self._packer.pack(message)
        return self._packer.getbuffer()


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(data: bytes | memoryview | str, read_map: Callable[[dict[Any, Any]], Any] | None = None) -> Any:
    """Arrays come out read-only, and numpy's scalars as Python's. `read_map` reads other tags."""
    if isinstance(data, str):
        raise RequestError("got a text frame, expected a binary one holding msgpack", "malformed")
    items = 0

    def read(container: Any) -> Any:
        nonlocal items
        items += 1 + len(container)
        if items > MAX_ITEMS:
            raise RequestError(f"the message has over {MAX_ITEMS} items; send numbers as arrays", "too_large")
        if isinstance(container, dict):
            for key, value in container.items():
                if isinstance(value, Fault):
                    raise RequestError(f"{key[:80]}: {value}", "malformed")
            return (read_map or _decode)(container)
        for item in container:
            if isinstance(item, Fault):
                return item
        return container

    limits = {"max_array_len": MAX_CONTAINER_ITEMS, "max_map_len": MAX_CONTAINER_ITEMS, "max_ext_len": 0}
    try:
        message = msgpack.unpackb(data, object_hook=read, list_hook=read, **limits)
    except RequestError:
        raise
    except msgpack.StackError:
        raise RequestError("the message is nested too deeply", "too_large") from None
    except (ValueError, msgpack.UnpackException) as error:
        reason = str(error) or type(error).__name__
        raise RequestError(f"the message cannot be read as msgpack: {reason:.200}", "malformed") from None
    if isinstance(message, Fault):
        raise RequestError(f"the message: {message}", "malformed")
    return message


def _encode(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in PLAIN_KINDS:
        if isinstance(value, np.generic):
            return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
        return {
            b"__ndarray__": True,
            b"data": value.ravel().view(np.uint8).data,
            b"dtype": value.dtype.str,
            b"shape": value.shape,
        }
    raise TypeError(f"cannot send {getattr(value, 'dtype', type(value).__name__)}")


def _decode(fields: dict[Any, Any]) -> Any:
    dtype, data = fields.get(b"dtype"), fields.get(b"data")
    if b"__ndarray__" in fields:
        return read_array(dtype, data, fields.get(b"shape"))
    if b"__npgeneric__" not in fields:
        return fields
    # Python's own types hold every such value exactly, and a cast could change one that does not fit.
    value = data if isinstance(data, int | float | str | bytes) else Fault("got a scalar without a value")
    return _check_dtype(dtype) or value


def read_array(dtype: Any, data: Any, shape: Any, is_fortran: bool = False) -> "NDArray[Any] | Fault":
    if fault := _check_dtype(dtype):
        return fault
    if not (
        isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(isinstance(length, int) and length >= 0 for length in shape)
    ):
        return Fault(f"got an array whose shape is not a list of at most {MAX_DIMENSIONS} lengths")
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    except (TypeError, ValueError, OverflowError):
        return Fault(f"got data that does not make dtype {dtype} and shape {shape}")


def _check_dtype(dtype: Any) -> "Fault | None":
    if not isinstance(dtype, str):
        return Fault("got an array whose dtype is not a string")
    if dtype not in USUAL_DTYPES and not PLAIN_DTYPE.fullmatch(dtype):
        return Fault(f"got dtype {dtype[:40]!r}, expected numbers or text; object arrays are refused")
    return None


class Fault(Exception):
    """A bad array, returned rather than raised, so that it reaches the map that knows its name."""
