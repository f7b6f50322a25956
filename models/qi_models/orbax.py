"""The arrays of an Orbax checkpoint, read through tensorstore and without JAX."""

import ast
import logging
import math
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.files import Stored, first_line, read_json, stamp
from qi_models.weights import Shapes, release_pages

log = logging.getLogger(__name__)

LARGEST_SHARED_CHUNK = 2**24
"""In bytes. Up to this size, decompressing a chunk again for each of its layers costs little."""


class Metadata(Stored):
    tree_metadata: dict[str, Any]
    use_zarr3: bool = False


class OrbaxArrays:
    """Named by their path in the tree, without the root `params` or a trailing `value`."""

    def __init__(self, folder: Path, cache_dir: Path) -> None:
        try:
            import tensorstore
        except ImportError as error:
            raise LoadError(f"{folder} is in openpi's JAX format: pip install 'qi-server[jax]'") from error
        self._store, self.folder = tensorstore, folder
        self.files = [path for path in folder.rglob("*") if path.is_file()]
        self._split = cache_dir / "orbax" / stamp(self.files)
        metadata = read_json(folder / "_METADATA", Metadata)
        self._driver = "zarr3" if metadata.use_zarr3 else "zarr"
        with self._reading("_METADATA"):
            keys = [".".join(ast.literal_eval(key)) for key in metadata.tree_metadata]
        self._keys = {
            key.removeprefix("params.").removesuffix(".value").replace(".", "/"): key for key in keys
        }
        self._arrays = {name: self._open(name) for name in self._keys}
        self.shapes: Shapes = {name: tuple(array.shape) for name, array in self._arrays.items()}
        for name, array in self._arrays.items():
            if array.dtype.name not in ("float32", "float16", "bfloat16"):
                raise LoadError(f"{folder}: {name} is {array.dtype.name}, expected 16 or 32-bit floats")

    def read(self, name: str, index: tuple[Any, ...], device: torch.device) -> Tensor:
        with self._reading(name):
            array = self._arrays[name][index].read().result()
        release_pages([*self.files, *self._split.glob(f"{self._keys[name]}/*")], device)
        dtype = getattr(torch, array.dtype.name)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype).to(device)

    def split(self, steps: Mapping[str, int], device: torch.device) -> None:
        """Orbax compresses all layers of a weight together, in chunks of gigabytes, and a model loads by
        layer. So large arrays are stored again in the cache, once, in chunks `steps[name]` long."""
        names = {name: step for name, step in steps.items() if self._is_coarser(name, step)}
        if not names:
            return
        with self._reading(f"its copy in {self._split}"):
            self._split.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self._split}.lock"):
                if not self._split.exists():
                    self._write_split(names)
            self._arrays |= {name: self._open_split(self._split, name) for name in names}
        release_pages([*self.files, *self._split.glob("*/*")], device)

    def _is_coarser(self, name: str, step: int) -> bool:
        chunk = self._arrays[name].chunk_layout.read_chunk.shape
        return chunk[0] > step and self._bytes(name, chunk) > LARGEST_SHARED_CHUNK

    def _write_split(self, names: Mapping[str, int]) -> None:
        partial = self._split.with_suffix(".part")
        shutil.rmtree(partial, ignore_errors=True)
        needed = sum(self._bytes(name, self.shapes[name]) for name in names)
        if needed > (free := shutil.disk_usage(partial.parent).free):
            raise LoadError(
                f"{self.folder} needs {needed / 1e9:.1f} GB in {partial.parent}, "
                f"and {free / 1e9:.1f} GB are free"
            )
        log.info("Unpacking %.1f GB of %s to %s, once", needed / 1e9, self.folder, self._split)
        for name, step in names.items():
            shape, chunk = self.shapes[name], self._arrays[name].chunk_layout.read_chunk.shape
            layout = self._store.ChunkLayout(chunk_shape=(step, *chunk[1:]))
            target = self._open_split(
                partial, name, create=True, shape=shape, dtype=self._arrays[name].dtype, chunk_layout=layout
            )
            for first, *rest in product(*map(_spans, [0] * len(shape), shape, chunk)):
                source = self._open(name, held_bytes=2 * self._bytes(name, chunk))
                for part in _spans(first.start, first.stop, step):
                    with self._reading(name):
                        values = source[(part, *rest)].read().result()
                    target[(part, *rest)].write(values).result()
                del source
        partial.rename(self._split)

    def _open(self, name: str, held_bytes: int = 0) -> Any:
        files: dict[str, Any] = {"driver": "file", "path": f"{self.folder.resolve()}/"}
        if (self.folder / "manifest.ocdbt").exists():
            files = {"driver": "ocdbt", "base": files}
        spec = {
            "driver": self._driver,
            "kvstore": files,
            "path": self._keys[name],
            "cache_pool": {"total_bytes_limit": held_bytes},
            "recheck_cached_data": False,
            # By default a chunk that is lost reads as zeros.
            "fill_missing_data_reads": False,
        }
        with self._reading(name):
            return self._store.open(spec, read=True).result()

    def _open_split(self, root: Path, name: str, **options: Any) -> Any:
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{root.resolve()}/{self._keys[name]}/"},
            "metadata": {"chunk_key_encoding": {"name": "v2"}, "codecs": ["bytes", "crc32c"]},
            "fill_missing_data_reads": False,
            "store_data_equal_to_fill_value": True,
        }
        return self._store.open(spec, **options).result()

    def _bytes(self, name: str, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self._arrays[name].dtype.numpy_dtype.itemsize

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, SyntaxError, OSError) as error:
            # tensorstore appends its whole specification and source lines in brackets.
            reason = re.split(r" \[[a-z_ ]+=", first_line(error))[0]
            raise LoadError(f"{self.folder} is damaged or incomplete, at {what}: {reason}") from error


def _spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
