"""Where a call's inputs wait, so that the next call can be uploaded while one runs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels import frames
from qi_models.interface import Call, Network
from qi_server.backend import Backend


class Block:
    """All inputs share one block, frames last, so that one copy uploads just the bytes in use."""

    def __init__(self, network: Network, max_frames: int) -> None:
        self._buffers, self._starts, self.frames_start = network.buffers, {}, 0
        for name, (shape, dtype) in network.buffers.items():
            self._starts[name] = self.frames_start
            self.frames_start += math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
        self.size = self.frames_start + frames.buffer_bytes(max_frames)

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        return {
            name: memory[self._starts[name] :].view(dtype)[: math.prod(shape)].view(shape)
            for name, (shape, dtype) in self._buffers.items()
        }


class Slot:
    """One call's block in pinned memory. It may be written again once that call has run."""

    def __init__(self, block: Block, backend: Backend, sends_ahead: bool) -> None:
        self._host = torch.empty(block.size, dtype=torch.uint8, pin_memory=bool(backend.gpu))
        self._start = self._end = block.frames_start
        # Through numpy: torch's CPU operations can wake its thread pool, which stalls for milliseconds.
        self._arrays = {name: view.numpy().reshape(-1) for name, view in block.views(self._host).items()}
        self._frames = self._host[self._start :].numpy()
        self._stream, self._is_ahead = None, False
        if backend.gpu and sends_ahead:
            self._stream = torch.cuda.Stream()
            self._ahead = torch.empty_like(self._host, device=backend.ops.device)

    def write(self, call: Call) -> None:
        self.write_arrays(call.arrays)
        self._end, self._is_ahead = self._start + frames.write_frames(self._frames, call.frames), False

    def write_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in arrays.items():
            target = self._arrays[name]
            target[: array.size] = array.reshape(-1)
            if array.size < target.size:
                target[array.size :] = 0

    def send_ahead(self) -> None:
        """Moves the frames to the GPU, beside the call that runs there. The arrays may still change."""
        if self._stream:
            used = slice(self._start, self._end)
            with torch.cuda.stream(self._stream):
                self._ahead[used].copy_(self._host[used], non_blocking=True)
            self._stream.synchronize()
            self._is_ahead = True

    def copy_to(self, memory: Tensor) -> None:
        """On the current stream."""
        split = self._start if self._is_ahead else self._end
        memory[:split].copy_(self._host[:split], non_blocking=True)
        if self._is_ahead:
            memory[split : self._end].copy_(self._ahead[split : self._end])
