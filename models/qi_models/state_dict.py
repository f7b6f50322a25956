"""A training stack's tensors in memory, read as those of the file that it would save."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.peft import Adapted
from qi_models.weights import Rows, Tensors, expect, pick

WRAPPING = re.compile(r"^module\.|_orig_mod\.")
"""What DistributedDataParallel and `torch.compile` add to a name."""
STATISTICS = re.compile(r"normalize_\w+\.buffer_")
"""LeRobot 0.3 keeps them among the weights."""


class StateDict:
    files: Sequence[Path] = ()

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self.shapes = tensors, {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        tensor = pick(self._tensors[name].detach(), rows)
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            raise LoadError(f"{name} is quantised or integer ({tensor.dtype})")
        return torch.empty(tensor.shape, device=device, dtype=dtype).copy_(tensor)


def with_state_dict(tensors: Tensors, state_dict: Mapping[str, Tensor]) -> Tensors:
    """It replaces the whole of each source that it names. Others, such as a frozen VAE, are read again."""
    for key, value in state_dict.items():
        if not (isinstance(key, str) and isinstance(value, Tensor)):
            raise LoadError(f"the state dict's {key!r:.200} is a {type(value).__name__}, expected a tensor")
        if STATISTICS.search(key):
            raise LoadError(f"the state dict's {key} is a statistic, which no update changes; leave it out")
    given = {WRAPPING.sub("", key): tensor for key, tensor in state_dict.items()}
    named = [(source, _names(source, given)) for source in sources(tensors)]
    # Largest first, so that a tensor which both a base and its adapter hold goes with the rest of its kind.
    named.sort(key=lambda pair: len(pair[0].shapes.keys() & pair[1]), reverse=True)
    owners: dict[str, int] = {}
    for source, names in named:
        owners = {key: id(source) for name, key in names.items() if name in source.shapes} | owners
    replacements: dict[int, Tensors] = {}
    for source, names in [pair for pair in named if id(pair[0]) in owners.values()] or named[:1]:
        own = {name: given[key] for name, key in names.items() if owners.get(key) in (None, id(source))}
        replacements[id(source)] = new = StateDict(own)
        expect(new.shapes, source.shapes, "the state dict")
    return _replaced(tensors, replacements)


def _names(source: Tensors, given: Mapping[str, Tensor]) -> dict[str, str]:
    """From the source's name for each tensor to its key."""
    # A state dict lists a tied tensor under each of its names, and a file under one.
    stored = given.keys() & getattr(source, "stored", {}).values()
    places = {_place(given[key]) for key in stored}
    keys = [key for key, tensor in given.items() if key in stored or _place(tensor) not in places]
    rename = getattr(source, "rename", None)
    return rename(keys) if rename else {key: key for key in keys}


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _parts(tensors: Tensors) -> dict[str, Any]:
    """What a view of other tensors reads from. A source has `rename`, from stored keys to its names."""
    held = {} if hasattr(tensors, "rename") else vars(tensors)
    return {
        name: value for name, value in held.items() if hasattr(value, "shapes") and hasattr(value, "read")
    }


def sources(tensors: Tensors) -> Iterator[Tensors]:
    if not (parts := _parts(tensors)):
        yield tensors
    for part in parts.values():
        yield from sources(part)


def _replaced(tensors: Tensors, replacements: Mapping[int, Tensors]) -> Tensors:
    # Whole weights have their adapter merged in, and it must not be added twice.
    if isinstance(tensors, Adapted) and id(tensors.base) in replacements:
        if len(replacements) > 1:
            raise LoadError("the state dict has both whole weights and an adapter; give one of them")
        tensors = tensors.base
    if id(tensors) in replacements:
        return replacements[id(tensors)]
    view = copy(tensors)
    vars(view).update({name: _replaced(part, replacements) for name, part in _parts(tensors).items()})
    return view
