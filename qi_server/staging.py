"""Where a call's inputs wait, so that the next call can be uploaded while one runs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels import frames
from qi_models.interface import Call, Network

LANE_FRAME_BYTES = 4 * 10**6
"""For each camera: 1280x720 fits, or 640x480 as floats. A call with larger frames runs alone."""


class Block:
    """All inputs share one block, frames last, so that one copy uploads just the bytes in use.

    A batch has a lane for each call, which is a block with less room for frames.
    """

    def __init__(self, network: Network, max_frames: int) -> None:
        self._buffers, self._starts, self.frames_start = network.buffers, {}, 0
        for name, (shape, dtype) in network.buffers.items():
            self._starts[name] = self.frames_start
            self.frames_start += math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
        self.size = self.frames_start + frames.buffer_bytes(max_frames)
        self.lane_size = self.frames_start + max_frames * LANE_FRAME_BYTES

    def views(self, memory: Tensor, batch: int = 1) -> dict[str, Tensor]:
        """For several calls, these are copies."""
        arrays = self.arrays(self.lanes(memory, batch)).items()
        return {name: values.contiguous().view(-1, *self._buffers[name][0][1:]) for name, values in arrays}

    def arrays(self, lanes: Tensor) -> dict[str, Tensor]:
        """Each in its place, as [batch, values]."""
        return {
            name: lanes[:, self._starts[name] :].view(dtype)[:, : math.prod(shape)]
            for name, (shape, dtype) in self._buffers.items()
        }

    def frames(self, memory: Tensor, batch: int = 1) -> Tensor:
        return self.lanes(memory, batch)[:, self.frames_start :]

    def lanes(self, memory: Tensor, batch: int) -> Tensor:
        return memory[: batch * self.lane_size if batch > 1 else None].view(batch, -1)


class Slot:
    """One call's block in pinned memory. It may be written again once that call has run."""

    def __init__(self, block: Block, memory: Tensor, ahead_bytes: int, is_small: bool = False) -> None:
        """`memory` is what the network reads. Frames of up to `ahead_bytes` can be sent ahead."""
        self._memory, self._lane_size = memory, block.lane_size
        size = block.lane_size if is_small else block.size
        self.host = torch.empty(size, dtype=torch.uint8, pin_memory=memory.is_cuda)
        self._start = self.end = block.frames_start
        # Through numpy: torch's CPU operations can wake its thread pool, which stalls for milliseconds.
        self.arrays = {name: view.numpy().reshape(-1) for name, view in block.views(self.host).items()}
        self._frames = frames.FrameWriter(self.host[self._start :].numpy())
        self._written: dict[str, NDArray[Any]] = {}
        self._ahead, self._is_ahead = memory.new_empty(ahead_bytes), False
        self._stream = torch.cuda.Stream() if ahead_bytes else None
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._copies_are_for = (0, False, 0)

    @property
    def fits_lane(self) -> bool:
        """Whether its call can join a batch."""
        return self.end <= self._lane_size

    def holds(self, call: Call) -> bool:
        return self._start + frames.used_bytes(call.frames) <= len(self.host)

    def write(self, call: Call) -> None:
        self.write_arrays(call.arrays)
        self.end, self._is_ahead = self._start + self._frames.write(call.frames), False

    def write_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """A read-only array is taken for a constant, and not written twice in a row."""
        for name, array in arrays.items():
            if self._written.get(name) is array and not array.flags.writeable:
                continue
            target, self._written[name] = self.arrays[name], array
            if array.size == target.size:
                target[:] = array.ravel()
            else:
                target[: array.size] = array.ravel()
                target[array.size :] = 0

    def send_ahead(self) -> None:
        """Moves the frames to the GPU, beside the call that runs there. The arrays may still change."""
        size = self.end - self._start
        if self._stream and size <= len(self._ahead):
            with torch.cuda.stream(self._stream):
                self._ahead[:size].copy_(self.host[self._start : self.end], non_blocking=True)
            self._stream.synchronize()
            self._is_ahead = True

    def upload(self, lane: int = 0) -> None:
        """On the current stream."""
        # Slicing a tensor takes as long as starting the copy, and the size seldom changes.
        if self._copies_are_for != (self.end, self._is_ahead, lane):
            memory, split = (
                self._memory[lane * self._lane_size :],
                self._start if self._is_ahead else self.end,
            )
            self._copies = [(memory[:split], self.host[:split])]
            if self._is_ahead:
                self._copies.append((memory[split : self.end], self._ahead[: self.end - split]))
            self._copies_are_for = (self.end, self._is_ahead, lane)
        for target, source in self._copies:
            target.copy_(source, non_blocking=True)
