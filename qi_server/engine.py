"""Runs a network on fixed buffers: as CUDA Graphs on a GPU, eagerly on a CPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from qi_kernels.graphs import capture
from qi_models.interface import Call, Floats, Network, Stage, TokenNetwork, Variant
from qi_models.sampler import WARM
from qi_server.backend import Backend
from qi_server.progress import Report
from qi_server.staging import Block, Slot
from qi_server.tokens import TokenLoop

AHEAD_BYTES = 8 * 10**6
"""For each camera: 1920x1080 fits. Larger frames are uploaded when their call starts."""


class Warm(NamedTuple):
    """A variant with the steps of a warm start."""

    variant: Variant


class Engine:
    def __init__(self, network: Network, backend: Backend, max_frames: int, slots: int = 1) -> None:
        self.network, self.backend = network, backend
        self.graphs: dict[Variant | Warm, torch.cuda.CUDAGraph] = {}
        self.is_polled = False
        """Whether `launch` and `is_done` do the work between them. Neither then waits for the device."""
        block = Block(network, max_frames)
        memory = torch.empty(block.size, dtype=torch.uint8, device=backend.ops.device)
        ahead_bytes = max_frames * AHEAD_BYTES if backend.gpu and slots > 1 else 0
        self.slots = [Slot(block, memory, ahead_bytes) for _ in range(slots)]
        self._is_launched = False
        self.inputs, self.frames = block.views(memory), memory[block.frames_start :]
        writer = network if isinstance(network, TokenNetwork) else None
        shape = writer.output.shape if writer else network.buffers["noise"][0]
        self._output = torch.empty(shape, pin_memory=bool(backend.gpu))
        self._tokens = TokenLoop(writer, self._output) if writer else None
        self._token_graphs: dict[Variant | Warm, torch.cuda.CUDAGraph] = {}
        self._host_output = self._output.numpy()

    def upload(self, call: Call) -> None:
        """For a caller that has the engine to itself."""
        self.slots[0].write(call)
        self.load(self.slots[0])

    def load(self, slot: Slot) -> None:
        self._is_launched = False
        slot.upload()

    def launch(self, variant: Variant | Warm) -> None:
        """Starts the graph, if there is one, so that the next `run` only has to wait for it."""
        if self.graphs:
            self.graphs[variant].replay()
            self._is_launched = True

    def is_done(self) -> bool:
        """Whether `run` would return at once, after a launch."""
        return self.backend.stream.query()

    def run(self, variant: Variant | Warm) -> Floats:
        """The network's output for what was last uploaded."""
        if not self.graphs:
            self.run_eagerly(variant)
            if self._tokens:
                self._tokens.run_eagerly(partial(self._add_token, variant))
        elif not self._is_launched:
            self.launch(variant)
        self._is_launched = False
        if self._tokens and self.graphs:
            self._tokens.replay(self._token_graphs[variant])
        elif self.backend.gpu:
            self.backend.stream.synchronize()
        return self._host_output[0].copy()

    def run_eagerly(self, variant: Variant | Warm) -> None:
        """What runs once for each observation."""
        value, stages = self.frames, self._stages(variant)
        for stage in stages[:-1] if self._tokens else stages:
            value = stage(value)
        if self._tokens:
            self._tokens.report()
        else:
            self._output.copy_(value, non_blocking=True)

    def _add_token(self, variant: Variant | Warm) -> None:
        assert self._tokens
        self._stages(variant)[-1](self.frames)
        self._tokens.report()

    def _stages(self, variant: Variant | Warm) -> list[Stage]:
        inputs = self.inputs
        if isinstance(variant, Warm):
            inputs, variant = inputs | {WARM: inputs["noise"]}, variant.variant
        return list(self.network.stages(inputs, variant).values())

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

    def capture(self, samples: Sequence[Call], report: Report, warm: bool = False) -> None:
        graph = None
        for call in samples if warm else ():
            self.upload(call)
            self.run_eagerly(Warm(call.variant))  # A kernel must not first be compiled during a capture.
            self.backend.stream.synchronize()
        torch.cuda.empty_cache()
        # The largest goes first, so that the others fit into its working memory.
        for index, call in enumerate(sorted(samples, key=lambda call: call.variant, reverse=True)):
            report("Capturing graphs", index, len(samples))
            self.upload(call)
            graph = self.graphs[call.variant] = capture(partial(self.run_eagerly, call.variant), graph)
            if self._tokens:
                self._token_graphs[call.variant] = capture(partial(self._add_token, call.variant), graph)
            self.run(call.variant)
            if warm:
                self.graphs[Warm(call.variant)] = capture(
                    partial(self.run_eagerly, Warm(call.variant)), graph
                )
                self.run(Warm(call.variant))
        self.is_polled = not self._tokens
