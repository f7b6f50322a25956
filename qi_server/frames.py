"""Runs a world model's prediction of frames in slices, on buffers of its own, so calls can run in between."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from qi_kernels.graphs import capture
from qi_models.interface import Call, Network, WorldNetwork
from qi_server.backend import Backend
from qi_server.staging import Block, Slot


class FramePredictor:
    def __init__(self, network: Network, backend: Backend, sample: Call) -> None:
        assert isinstance(network, WorldNetwork)
        self._backend, self._lock, block = backend, threading.Lock(), Block(network, len(sample.frames))
        memory = torch.empty(block.size, dtype=torch.uint8, device=backend.ops.device)
        self._slot = Slot(block, memory, ahead_bytes=0)
        self._start = partial(network.predict_frames, block.views(memory), block.frames(memory))
        self._slot.write(sample)
        self._slot.upload()
        self._count = 0
        for self._last in self._start():  # noqa: B020
            self._count += 1
        self._output = torch.empty(self._last.shape, dtype=torch.uint8, pin_memory=bool(backend.gpu))
        # Not beside the calls' graphs: what one slice leaves for the next must outlast a call.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        if backend.gpu:
            torch.cuda.empty_cache()
            for work in self._eager_slices():
                self._graphs.append(capture(work, self._graphs[0] if self._graphs else None))

    @contextmanager
    def predicting(self, call: Call) -> Iterator[list[Callable[[], None]]]:
        """Gives the work, to be done in order. Inside the block, `result` then has the frames."""
        with self._lock:
            self._slot.write(call)
            slices = [graph.replay for graph in self._graphs] or self._eager_slices()
            yield [partial(self._finish, work) for work in (self._slot.upload, *slices, self._download)]

    def result(self) -> NDArray[np.uint8]:
        return self._output.numpy().copy()

    def _eager_slices(self) -> list[Callable[[], None]]:
        slices = self._start()

        def advance() -> None:
            self._last = next(slices)

        return [advance] * self._count

    def _download(self) -> None:
        self._output.copy_(self._last, non_blocking=True)

    def _finish(self, work: Callable[[], None]) -> None:
        with self._backend.active():
            work()
            if self._backend.gpu:
                self._backend.stream.synchronize()
