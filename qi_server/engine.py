"""Runs a network on fixed buffers: as CUDA Graphs on a GPU, eagerly on a CPU."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qi_kernels import frames
from qi_kernels.graphs import capture
from qi_models.interface import Call, Floats, Network, Variant
from qi_server.backend import Backend
from qi_server.progress import Report


class Engine:
    """All inputs share one block, frames last, so that a call uploads them in one copy of just the bytes used."""

    def __init__(self, network: Network, backend: Backend, max_frames: int) -> None:
        self.network, self.backend = network, backend
        self.graphs: dict[Variant, torch.cuda.CUDAGraph] = {}
        starts, self._frames_start = {}, 0
        for name, (shape, dtype) in network.buffers.items():
            starts[name] = self._frames_start
            self._frames_start += math.ceil(math.prod(shape) * dtype.itemsize / 256) * 256
        size = self._frames_start + frames.buffer_bytes(max_frames)
        self._host = torch.empty(size, dtype=torch.uint8, pin_memory=bool(backend.gpu))
        self._device = torch.empty_like(self._host, device=backend.ops.device) if backend.gpu else self._host

        def views(block: Tensor) -> dict[str, Tensor]:
            return {
                name: block[starts[name] :].view(dtype)[: math.prod(shape)].view(shape)
                for name, (shape, dtype) in network.buffers.items()
            }

        self.inputs, self.frames = views(self._device), self._device[self._frames_start :]
        # Through numpy: torch's CPU operations can wake its thread pool, which stalls for milliseconds.
        self._host_inputs = {name: view.numpy().reshape(-1) for name, view in views(self._host).items()}
        self._host_frames = self._host[self._frames_start :].numpy()
        self._output = torch.empty(network.buffers["noise"][0], pin_memory=bool(backend.gpu))
        self._host_output = self._output.numpy()

    def upload(self, call: Call) -> None:
        for name, array in call.arrays.items():
            self._host_inputs[name][: array.size] = array.reshape(-1)
            self._host_inputs[name][array.size :] = 0
        used = self._frames_start + frames.write_frames(self._host_frames, call.frames)
        if self.backend.gpu:
            self._device[:used].copy_(self._host[:used], non_blocking=True)

    def run(self, variant: Variant) -> Floats:
        """The network's output for what was last uploaded."""
        if self.graphs:
            self.graphs[variant].replay()
        else:
            self.run_eagerly(variant)
        if self.backend.gpu:
            self.backend.stream.synchronize()
        return self._host_output[0].copy()

    def run_eagerly(self, variant: Variant) -> None:
        value = self.frames
        for stage in self.network.stages(self.inputs, variant).values():
            value = stage(value)
        self._output.copy_(value, non_blocking=True)

    def tune(self, samples: Sequence[Call], cache_dir: Path, seconds: float, report: Report) -> None:
        from qi_kernels.tuned import TunedOps
        from qi_kernels.tuning import TacticCache, Tuner

        ops = self.backend.ops
        assert isinstance(ops, TunedOps)
        cache = TacticCache(ops, cache_dir)
        tuner = Tuner(ops, cache, seconds)
        for index, call in enumerate(samples):
            report("Tuning kernels", index, len(samples))
            self.upload(call)
            value = self.frames
            for stage in self.network.stages(self.inputs, call.variant, brief=True).values():
                tuner.tune(partial(stage, value))
                value = stage(value)
            self.backend.stream.synchronize()
        cache.save()

    def capture(self, samples: Sequence[Call], report: Report) -> None:
        graph = None
        torch.cuda.empty_cache()
        # The largest goes first, so that the others fit into its working memory.
        for index, call in enumerate(sorted(samples, key=lambda call: call.variant, reverse=True)):
            report("Capturing graphs", index, len(samples))
            self.upload(call)
            graph = self.graphs[call.variant] = capture(partial(self.run_eagerly, call.variant), graph)
            self.run(call.variant)
