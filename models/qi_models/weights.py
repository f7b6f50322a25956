"""Sources of named tensors, read one at a time."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qi_kernels.ops import Ops, Weight
from qi_models.errors import LoadError
from qi_models.files import Stored, read_json, stamp

T = TypeVar("T")
WEIGHTS = "model.safetensors"
Shapes = dict[str, tuple[int, ...]]
Rows = list[int] | None
"""Those to read of a table; None for all."""


def with_biases(weights: Shapes) -> Shapes:
    return {
        f"{name}.{part}": part_shape
        for name, shape in weights.items()
        for part, part_shape in (("weight", shape), ("bias", shape[:1]))
    }


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def count_parameters(shapes: Shapes, *dropped: str) -> int:
    """Of the tensors in whose names nothing of `dropped` occurs."""
    return sum(math.prod(shape) for name, shape in shapes.items() if not any(d in name for d in dropped))


def is_norm_weight(name: str) -> bool:
    return "norm" in name and name.endswith("weight") and ".linear." not in name


class Tensors(Protocol):
    shapes: Shapes

    @property
    def files(self) -> Sequence[Path]: ...

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor: ...


def expect(found: Shapes, expected: Shapes, source: Path | str) -> None:
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {list(found[name])}, expected {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    listed = [f"{len(names)} {kind} ({'; '.join(names[:3])})" for kind, names in faults.items() if names]
    if listed:
        raise LoadError(f"{source} has the wrong tensors: {', '.join(listed)}")


def pick(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor if rows is None else tensor[rows]


def shares_memory(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def release_pages(paths: Iterable[Path], device: torch.device) -> None:
    """On a Jetson, a page cache full of the checkpoint can make the GPU's allocations fail."""
    for path in paths if shares_memory(device) else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def renamed(rename: Callable[[str], str | None], keys: list[str]) -> dict[str, str]:
    """From each name to its key. `rename` gives None for a tensor that is never read."""
    stored: dict[str, str] = {}
    for key in keys:
        if (name := rename(key)) and stored.setdefault(name, key) != key:
            raise LoadError(f"the checkpoint has one tensor twice, as {stored[name]} and as {key}")
    return stored


class ShardIndex(Stored):
    weight_map: dict[str, str]


class TensorFile:
    """A safetensors file or its shards, under the names that `rename` gives. It leaves out the unused."""

    def __init__(self, path: Path, rename: Callable[[list[str]], dict[str, str]] | None = None) -> None:
        index = path.with_name(f"{path.name}.index.json")
        self.path, self.files, self.rename = path, [path], rename
        if index.exists() and not path.exists():
            shards = sorted(set(read_json(index, ShardIndex).weight_map.values()))
            self.path, self.files = index, [path.parent / Path(shard).name for shard in shards]
        self._stamps: dict[Path, str] = {}
        self._homes: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        shapes = {}
        for shard in self.files:
            with self._open(shard) as file:
                for key in file.keys():  # noqa: SIM118
                    if self._homes.setdefault(key, shard) != shard:
                        raise LoadError(f"{key} is in both {self._homes[key]} and {shard}")
                    header = file.get_slice(key)
                    shapes[key], self._types[key] = tuple(header.get_shape()), header.get_dtype()
        self.stored = rename(list(shapes)) if rename else {key: key for key in shapes}
        self.shapes = {name: shapes[key] for name, key in self.stored.items()}

    def require_floats(self) -> None:
        for key in self.stored.values():
            if self._types[key] not in ("F64", "F32", "F16", "BF16"):
                raise LoadError(f"{self._homes[key]}: {key} is quantised or integer ({self._types[key]})")

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        key = self.stored[name]
        # The file is mapped for this tensor alone, so that those read before it take no memory.
        with self._open(self._homes[key]) as file:
            # Always a copy: a view would change if the file did. A GPU converts sooner than its host.
            tensor = pick(file.get_tensor(key), rows).to(device).to(dtype, copy=device.type == "cpu")
        release_pages([self._homes[key]], device)
        return tensor

    def _open(self, path: Path) -> Any:
        if not path.is_file():
            raise LoadError(f"{path} is missing")
        if self._stamps.setdefault(path, now := stamp([path])) != now:
            raise LoadError(f"{path} has changed since it was opened")
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is unreadable, cut short, or only a Git LFS pointer: {error}") from error


@dataclass
class RandomTensors:
    """Seeded by name, and scaled so that activations keep their size. No tensor is zero, so none can hide."""

    shapes: Shapes
    around_one: Callable[[str], bool]
    files: Sequence[Path] = ()

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        shape = self.shapes[name]
        if device.type == "meta":
            return torch.empty(shape, device=device, dtype=dtype)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        tensor = torch.empty(shape, device=device, dtype=torch.bfloat16)
        return pick(tensor.normal_(float(self.around_one(name)), spread, generator=generator), rows).to(dtype)


class Table:
    """From token ids to their embeddings. Unless resident, only their rows are read."""

    def __init__(self, read: Callable[[Rows], Tensor], resident: bool) -> None:
        self._read, self._kept = read, read(None) if resident else None

    def __call__(self, ids: Tensor) -> Tensor:
        if self._kept is None:
            return self._read(ids.flatten().tolist()).unflatten(0, ids.shape)
        return torch.embedding(self._kept, ids)

    def whole(self) -> Tensor:
        return self._read(None) if self._kept is None else self._kept


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix for one set of operations."""

    tensors: Tensors
    ops: Ops
    resident: bool = True
    on_read: Callable[[int, int], None] | None = None
    looped: tuple[str, ...] = ()
    """The prefixes of what runs at every step. That is kept even when the rest is not resident."""
    batch: int = 1
    """The most requests that run together."""
    prefix: str = ""
    seen: set[str] = field(default_factory=set)

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, name: str) -> Tensor:
        return self._read(f"{name}.weight", self.ops.dtype)

    def table(self, name: str) -> "Table":
        return Table(partial(self._read, f"{name}.weight", self.ops.dtype), self.resident)

    def floats(self, name: str) -> Tensor:
        return self._read(name, torch.float32)

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.floats(f"{name}.weight"), self.floats(f"{name}.bias")

    def hold(self, load: Callable[..., T], *arguments: object) -> Callable[[], T]:
        """Load now and keep, or, unless resident, afresh at each use."""
        if not (self.resident or self.prefix.startswith(self.looped)):
            return partial(load, *arguments)
        loaded = load(*arguments)
        return lambda: loaded

    def pack(self, matrix: Tensor, bias: Tensor | None = None, paired: int = 0) -> Weight:
        """A layer's projection, in 8 bits if that is the precision.

        What runs at every step waits for its weights and not for the arithmetic, so its inputs stay wide.
        """
        weight = self.ops.pack(matrix, bias, paired=paired)
        return self.ops.narrow(weight, codes_inputs=not self.prefix.startswith(self.looped))

    def after_norm(
        self, shift: Tensor | None, matrix: Tensor, bias: Tensor | None = None, paired: int = 0
    ) -> Weight:
        """A norm's shift is constant, so its product is part of the next projection's bias."""
        if shift is not None:
            bias = torch.nn.functional.linear(shift, matrix.float(), bias)
        return self.pack(matrix, bias, paired)

    def _read(self, name: str, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        if self.on_read:
            self.seen.add(self.prefix + name)
            self.on_read(len(self.seen), len(self.tensors.shapes))
        return self.tensors.read(self.prefix + name, self.ops.device, dtype, rows)


@dataclass(frozen=True)
class Builder(Generic[T]):
    """A `Model.build` that calls `network` with a loader and the arguments."""

    tensors: Tensors
    looped: tuple[str, ...]
    network: Callable[..., T]
    arguments: tuple[object, ...]

    def __call__(
        self,
        ops: Ops,
        resident: bool = True,
        on_read: Callable[[int, int], None] | None = None,
        batch: int = 1,
    ) -> T:
        return self.network(Loader(self.tensors, ops, resident, on_read, self.looped, batch), *self.arguments)


def builder(
    tensors: Tensors, looped: tuple[str, ...], network: Callable[..., T], *arguments: object
) -> Builder[T]:
    return Builder(tensors, looped, network, arguments)
