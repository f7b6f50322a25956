"""Reads a pickle as plain data. It imports nothing and calls nothing: a class that it names stays a name.

`pickle.Unpickler` would not do, even with `find_class` closed: ten bytes can make it allocate gigabytes.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

from qi_models.errors import RequestError
from qi_server import wire

CLASSES = {
    "lerobot.async_inference.helpers": ("RemotePolicyConfig", "TimedObservation"),
    "numpy": ("dtype", "ndarray"),
    **{f"numpy.{core}.multiarray": ("_reconstruct", "scalar") for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": ("_frombuffer",) for core in ("core", "_core")},
}
LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE"),
    *("SHORT_BINBYTES", "BINBYTES", "BYTEARRAY8", "NONE"),
}
CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
"""The forms that count their items. The others take all since the last mark."""


@dataclass(eq=False)
class Object:
    """Stands for a class or a function, or with `arguments` for what calling it would have made."""

    name: str
    arguments: Any = None
    state: Any = None


def read_pickle(data: bytes) -> Any:
    reader = _Reader()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > wire.MAX_ITEMS:
                raise RequestError(f"the pickle has over {wire.MAX_ITEMS} instructions", "too_large")
            reader.follow(opcode.name, argument)
        return reader.stack.pop()
    except RequestError:
        raise
    except (ValueError, LookupError, DeprecationWarning):
        raise RequestError("the message cannot be read as a pickle", "malformed") from None


def to_numpy(key: str, value: Any) -> Any:
    """The array or number that an `Object` stands for. Any other value stays as it is."""
    match value:
        case Object("_reconstruct", _, (_, shape, dtype, bool(is_fortran), data)):
            return _array(key, dtype, data, shape, is_fortran)
        case Object("_frombuffer", (data, dtype, shape, "C" | "F" as order)):
            return _array(key, dtype, data, shape, order == "F")
        case Object("_frombuffer", (data, dtype, shape, "K", tuple(axes))):
            array = _array(key, dtype, data, shape, False)
            if all(type(axis) is int for axis in axes) and sorted(axes) == list(range(array.ndim)):
                return array.transpose(axes)
        case Object("scalar", (dtype, data)):
            return _array(key, dtype, data, (), False)
    if isinstance(value, Object):
        raise RequestError(
            f"{key:.80}: got a pickled {value.name}, expected a number or an array", "malformed"
        )
    return value


def _array(key: str, dtype: Any, data: Any, shape: Any, is_fortran: bool) -> np.ndarray[Any, Any]:
    match dtype, shape:
        case Object("dtype", (str(code), *_), (_, str(byte_order), *_)), tuple() if code[:1] != "U":
            array = wire.read_array(byte_order + code, data, list(shape), is_fortran)
            if isinstance(array, wire.Fault):
                raise RequestError(f"{key:.80}: {array}", "malformed")
            return array
    raise RequestError(f"{key:.80}: got an array that is not one of numbers", "malformed")


class _Reader:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def follow(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name == "MEMOIZE":
            self._memo.append(stack[-1])
        elif name in LITERALS or name in CONSTANTS:
            stack.append(CONSTANTS.get(name, argument))
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in OPERANDS or name in ("TUPLE", "APPENDS", "SETITEMS"):
            start = len(stack) - OPERANDS[name] if name in OPERANDS else self._marks.pop()
            items, stack[start:] = stack[start:], []
            self._collect(name, items)
        elif name in ("STACK_GLOBAL", "REDUCE", "NEWOBJ", "BUILD"):
            stack.append(_combine(name, stack.pop(-2), stack.pop()))
        elif name not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise RequestError(f"the pickle uses {name}, which plain data does not need", "malformed")

    def _collect(self, name: str, items: list[Any]) -> None:
        keys = items[::2]
        if name.startswith("TUPLE"):
            self.stack.append(tuple(items))
        elif name.startswith("APPEND") and isinstance(self.stack[-1], list):
            self.stack[-1] += items
        elif name.startswith("SET") and isinstance(self.stack[-1], dict) and set(map(type, keys)) <= {str}:
            self.stack[-1].update(zip(keys, items[1::2], strict=True))
        else:
            raise ValueError


def _combine(instruction: str, first: Any, second: Any) -> Object:
    match instruction, first, second:
        case "STACK_GLOBAL", str(module), str(name):
            if name in CLASSES.get(module, ()):
                return Object(name)
            raise RequestError(f"the pickle names {module!r:.80} {name!r:.80}, which is refused", "malformed")
        case "REDUCE" | "NEWOBJ", Object(name, None), tuple():
            return Object(name, second)
        case "BUILD", Object(_, tuple()), _:
            first.state = second
            return first
    raise ValueError
