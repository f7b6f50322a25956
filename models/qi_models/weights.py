"""Sources of named tensors, read one at a time."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qi_kernels.ops import Ops, Weight
from qi_models.errors import LoadError

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]


def with_biases(weights: Shapes) -> Shapes:
    return {
        f"{name}.{part}": part_shape
        for name, shape in weights.items()
        for part, part_shape in (("weight", shape), ("bias", shape[:1]))
    }


class Tensors(Protocol):
    shapes: Shapes

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor: ...


class TensorFile:
    """A safetensors file, under the names that `rename` gives. It leaves out tensors that are never used."""

    def __init__(self, path: Path, rename: Callable[[list[str]], dict[str, str]] | None = None) -> None:
        self.path = path
        if not path.is_file():
            raise LoadError(f"{path} is missing")
        try:
            self._file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is unreadable, cut short, or only a Git LFS pointer: {error}") from error
        keys = self._file.keys()
        self._stored = rename(keys) if rename else {key: key for key in keys}
        self.shapes = {
            name: tuple(self._file.get_slice(key).get_shape()) for name, key in self._stored.items()
        }

    def dtype(self, name: str) -> str:
        return self._file.get_slice(self._stored[name]).get_dtype()

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        # Always a copy: a view of the file would change if the file did.
        return self._file.get_tensor(self._stored[name]).to(device, dtype, copy=True)

    def expect(self, expected: Mapping[str, tuple[int, ...]]) -> None:
        shared = [name for name in expected if name in self.shapes]
        faults = {
            "missing": [name for name in expected if name not in self.shapes],
            "unexpected": [self._stored[name] for name in self.shapes if name not in expected],
            "misshapen": [
                f"{name} is {list(self.shapes[name])}, expected {list(expected[name])}"
                for name in shared
                if self.shapes[name] != expected[name]
            ],
            "quantised or integer": [
                name for name in shared if self.dtype(name) not in ("F64", "F32", "F16", "BF16")
            ],
        }
        found = [f"{len(names)} {kind} ({'; '.join(names[:3])})" for kind, names in faults.items() if names]
        if found:
            raise LoadError(f"{self.path} has the wrong tensors: {', '.join(found)}")


@dataclass
class RandomTensors:
    """Seeded by name, and scaled so that activations keep their size. No tensor is zero, so none can hide."""

    shapes: Shapes
    around_one: Callable[[str], bool]

    def read(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        shape = self.shapes[name]
        if device.type == "meta":
            return torch.empty(shape, device=device, dtype=dtype)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        tensor = torch.empty(shape, device=device, dtype=torch.bfloat16)
        return tensor.normal_(float(self.around_one(name)), spread, generator=generator).to(dtype)


@dataclass(frozen=True)
class Loader:
    """Reads the tensors under one prefix for one set of operations."""

    tensors: Tensors
    ops: Ops
    resident: bool = True
    on_read: Callable[[int, int], None] | None = None
    prefix: str = ""
    seen: set[str] = field(default_factory=set)

    def __truediv__(self, name: str | int) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def matrix(self, name: str) -> Tensor:
        return self._read(f"{name}.weight", self.ops.dtype)

    def floats(self, name: str) -> Tensor:
        return self._read(name, torch.float32)

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.floats(f"{name}.weight"), self.floats(f"{name}.bias")

    def hold(self, load: Callable[..., T], *arguments: object) -> Callable[[], T]:
        """Load now and keep, or, unless resident, afresh at each use."""
        if not self.resident:
            return partial(load, *arguments)
        loaded = load(*arguments)
        return lambda: loaded

    def after_norm(
        self, shift: Tensor | None, matrix: Tensor, bias: Tensor | None = None, paired: int = 0
    ) -> Weight:
        """A norm's shift is constant, so its product is part of the next projection's bias."""
        if shift is not None:
            bias = torch.nn.functional.linear(shift, matrix.float(), bias)
        return self.ops.pack(matrix, bias, paired=paired)

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        if self.on_read:
            self.seen.add(self.prefix + name)
            self.on_read(len(self.seen), len(self.tensors.shapes))
        return self.tensors.read(self.prefix + name, self.ops.device, dtype)
