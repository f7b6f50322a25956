"""The reference operations, in the forms that make a good ONNX graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.frames import Canvas, resize
from qi_kernels.ops import Ops, Stream


def resize_all(frames: Tensor, count: int, canvas: Canvas) -> Tensor:
    """The graph's input, which is one request's: [count, side, side, 3]."""
    return torch.stack([resize(frames[0], index, canvas) for index in range(count)])


class Layered:
    """A cache with a tensor for each layer. ONNX writes nothing in place, so a write copies its tensor."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.layers = layers

    def __getitem__(self, index: Any) -> "Tensor | Layered":
        first, *rest = index if isinstance(index, tuple) else (index,)
        if isinstance(first, slice):
            return Layered([layer[tuple(rest)] for layer in self.layers[first]])
        return self.layers[first][tuple(rest)]


class ExportOps(Ops):
    canvas: Canvas

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._caches: list[tuple[Layered, tuple[int, ...]]] = []

    def new_cache(self, *shape: int) -> Any:
        self._caches.append((cache := Layered([]), shape))
        return cache

    def start_call(self) -> None:
        """Made while tracing, the caches are part of the graph and not among its weights."""
        for cache, (depth, *shape) in self._caches:
            cache.layers = [torch.zeros(shape) for _ in range(depth)]

    def patchify(self, frames: Tensor, count: int, canvas: Canvas, first: int = 0) -> Tensor:
        """Also takes frames that are resized already. Their size is data, which ONNX cannot take."""
        assert not first, "a graph has one input for all frames"
        self.canvas, across = canvas, canvas.side // canvas.patch
        images = frames if frames.is_floating_point() else resize_all(frames, count, canvas)
        blocks = images.reshape(count, across, canvas.patch, across, canvas.patch, 3)
        patches = blocks.permute(0, 1, 3, 5, 2, 4).reshape(count, canvas.patches, -1)
        return F.pad(patches, (0, canvas.patch_width - patches.shape[-1]))

    def linear(self, x: Tensor | Stream, *rest: Any, **options: Any) -> Tensor:
        """A product of two dimensions becomes Gemm, which reads the weights as they lie."""
        rows = x.scaled if isinstance(x, Stream) else x
        return super().linear(rows.flatten(0, -2), *rest, **options).reshape(*rows.shape[:-1], -1)
