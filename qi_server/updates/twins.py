"""Walks two objects that the same code made, side by side."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qi_kernels.ops import Ops
from qi_models.weights import Loader

PLAIN = (str, bytes, int, float, np.generic, set, frozenset, Path, re.Pattern, type, torch.dtype)


class Pair(NamedTuple):
    place: str
    old: Tensor
    new: Tensor


class Differs(Exception):
    """Its message is the place."""


def pair_tensors(old: object, new: object, place: str) -> list[Pair]:
    """Every tensor that they hold, even in a closure. Raises `Differs` unless all else is equal."""
    pairs, waiting = [], [(place, old, new)]
    seen: dict[tuple[int, int], object] = {}
    while waiting:
        place, old, new = step = waiting.pop()
        if old is new or isinstance(old, Ops | Loader) or (id(old), id(new)) in seen:
            continue
        seen[id(old), id(new)] = step  # Keeps them alive, so that their ids stay theirs.
        if type(old) is not type(new) or not _look_alike(old, new):
            raise Differs(place)
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            pairs.append(Pair(place, _unexpanded(old), _unexpanded(new)))
        elif not isinstance(old, (*PLAIN, np.ndarray)):
            before, after = dict(_parts(old)), dict(_parts(new))
            if list(before) != list(after):
                raise Differs(place)
            waiting += [(place + name, before[name], after[name]) for name in reversed(before)]
    return pairs


def require_equal(old: object, new: object, place: str) -> None:
    for pair in pair_tensors(old, new, place):
        if not torch.equal(pair.old, pair.new):
            raise Differs(pair.place)


def overwrite(pairs: list[Pair]) -> None:
    """In one call: after each, a busy thread could keep the GIL for milliseconds."""
    with torch.inference_mode():  # The network may have been loaded in it.
        torch._foreach_copy_([pair.old for pair in pairs], [pair.new for pair in pairs])


def _look_alike(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor):
        return _layout(old) == _layout(new)
    if isinstance(old, np.ndarray):
        return old.dtype == new.dtype and np.array_equal(old, new)
    if isinstance(old, FunctionType):
        return old.__code__ is new.__code__
    return not isinstance(old, PLAIN) or old == new


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, _unexpanded(tensor).shape, tensor.dtype, tensor.device, tensor.layout


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif hasattr(value, "_asdict"):
        yield from ((f".{name}", item) for name, item in value._asdict().items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f".{name}", cell.cell_contents) for name, cell in cells)
        yield ".defaults", (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, partial):
        yield "", (value.func, value.args, value.keywords)
    elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        # Whatever else it holds is a cache of what follows from these.
        yield from ((f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value))
    else:
        # All that pickle would save, which covers the state of a tokenizer written in C++ or Rust.
        match value.__reduce_ex__(2):
            case (_, arguments, dict(attributes), *items):
                yield "", (arguments, items)
                yield from ((f".{name}", item) for name, item in attributes.items())
            case state:
                yield "", state


def _unexpanded(tensor: Tensor) -> Tensor:
    """torch writes to no tensor whose elements share memory."""
    for dim, stride in enumerate(() if tensor.is_mkldnn else tensor.stride()):
        if not stride and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
