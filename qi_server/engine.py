"""Runs a network on fixed buffers: as CUDA Graphs on a GPU, eagerly on a CPU."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.graphs import capture
from qi_models.errors import LoadError
from qi_models.interface import Call, Floats, Network, PromptNetwork, Stage, TokenNetwork, Variant
from qi_models.outputs import run_stages
from qi_models.sampler import WARM, Traced
from qi_server.backend import Backend
from qi_server.progress import Report
from qi_server.prompts import PromptSlots
from qi_server.staging import Block, Slot
from qi_server.tokens import TokenLoop

AHEAD_BYTES = 8 * 10**6
"""For each camera: 1920x1080 fits. Larger frames are uploaded when their call starts."""


class Warm(NamedTuple):
    """A variant with the steps of a warm start."""

    variant: Variant


class Result(NamedTuple):
    """On the device, until the next call overwrites it."""

    output: Tensor
    path: list[Tensor]
    """The chunk after each denoising step."""


class Engine:
    def __init__(
        self, network: Network, backend: Backend, max_frames: int, slots: int = 1, max_batch: int = 1
    ) -> None:
        """Each call of `slots` batches has a slot. The first `slots` of those take frames of any size."""
        self.network, self.backend = network, backend
        self.batch_sizes = sorted({max_batch, *(2**power for power in range(max_batch.bit_length()))})
        self.batch = 1
        """How many calls were last loaded."""
        self.graphs: dict[tuple[Variant | Warm, int], torch.cuda.CUDAGraph] = {}
        self.is_polled = False
        """Whether `launch` and `is_done` do the work between them. Neither then waits for the device."""
        block = self.block = Block(network, max_frames)
        size = max(block.size, max_batch * block.lane_size)
        memory = self.memory = torch.empty(size, dtype=torch.uint8, device=backend.ops.device)
        ahead_bytes = max_frames * AHEAD_BYTES if backend.gpu and slots > 1 else 0
        self.slots = [Slot(block, memory, ahead_bytes) for _ in range(slots)]
        self.slots += [Slot(block, memory, 0, is_small=True) for _ in range(slots * (max_batch - 1))]
        self._is_launched = False
        self.prompts = PromptSlots(network, backend) if isinstance(network, PromptNetwork) else None
        writer = network if isinstance(network, TokenNetwork) else None
        shape = writer.output.shape if writer else network.buffers["noise"][0]
        self._output = torch.empty(max_batch, *shape[1:], pin_memory=bool(backend.gpu))
        self._tokens = TokenLoop(writer, self._output) if writer else None
        self._host_output = self._output.numpy()
        self._results: dict[tuple[Variant | Warm, int], Result] = {}

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self.block.views(self.memory, self.batch)

    @property
    def frames(self) -> Tensor:
        return self.block.frames(self.memory, self.batch)

    def upload(self, *calls: Call) -> None:
        """For a caller that has the engine to itself."""
        for slot, call in zip(self.slots, calls, strict=False):
            slot.write(call)
        self.load(*self.slots[: len(calls)])

    def load(self, *slots: Slot) -> None:
        """As many as one of `batch_sizes`. If there are several, each `fits_lane`."""
        self.batch, self._is_launched = len(slots), False
        if self.prompts:
            self.prompts.learn(slots)
        for lane, slot in enumerate(slots):
            slot.upload(lane)

    def open_lanes(self, batch: int) -> Tensor:
        """In place of `load`, for a caller that writes on the device: each call's block, [batch, bytes]."""
        self.batch, self._is_launched = batch, False
        return self.block.lanes(self.memory, batch)

    def launch(self, variant: Variant | Warm) -> None:
        """Starts the graph, if there is one, so that the next `run` only has to wait for it."""
        if self.graphs:
            self.graphs[variant, self.batch].replay()
            self._is_launched = True

    def is_done(self) -> bool:
        """Whether `run` would return at once, after a launch."""
        return self.backend.stream.query()

    def run(self, variant: Variant | Warm) -> Floats:
        """The network's output for the one call that was last loaded."""
        return self.run_batch(variant)[0]

    def run_batch(self, variant: Variant | Warm) -> Floats:
        if not self.graphs:
            self.run_eagerly(variant)
            if self._tokens:
                self._tokens.finish_eagerly(partial(self._stages, variant), self.frames)
        elif not self._is_launched:
            self.launch(variant)
        self._is_launched = False
        if self._tokens and self.graphs:
            self._tokens.finish((variant, self.batch))
        elif self.backend.gpu:
            self.backend.stream.synchronize()
        return self._host_output[: self.batch].copy()

    def run_on_device(self, variant: Variant) -> Result:
        """It only queues the work, unless the network writes tokens."""
        if isinstance(self.network, TokenNetwork):
            self.run_batch(variant)
            return Result(self.network.output[: self.batch], [])
        if self.graphs:
            self.graphs[variant, self.batch].replay()
        else:
            self.run_eagerly(variant)
        return self._results[variant, self.batch]

    def run_eagerly(self, variant: Variant | Warm) -> None:
        """What runs once for each observation."""
        if self._tokens:
            self._tokens.begin(partial(self._stages, variant), self.frames)
            return
        inputs, key = Traced(self.inputs), (variant, self.batch)
        output = run_stages(self._stages(variant, inputs).values(), self.frames)
        if len(output) != self.batch:  # A copy would hand one call's chunk to all.
            raise LoadError(f"max_batch: the network gave {len(output)} results for {self.batch} calls")
        self._output[: self.batch].copy_(output, non_blocking=True)
        # A graph goes on writing to the tensors of its capture.
        if key not in self.graphs and not isinstance(variant, Warm):
            self._results[key] = Result(output, inputs.path)

    def _stages(self, variant: Variant | Warm, inputs: dict[str, Tensor] | None = None) -> dict[str, Stage]:
        inputs = inputs or self.inputs
        if isinstance(variant, Warm):
            inputs, variant = inputs | {WARM: inputs["noise"]}, variant.variant
        return self.network.stages(inputs, variant)

    def tune(self, samples: Sequence[Call], cache_dir: Path, seconds: float, report: Report) -> None:
        """Lone calls get `seconds`, and the larger batches as much between them."""
        from qi_kernels.tuned import TunedOps
        from qi_kernels.tuning import TacticCache, Tuner

        ops, sizes = self.backend.ops, self.batch_sizes
        assert isinstance(ops, TunedOps)
        cache = TacticCache(ops, cache_dir)
        for turn, batch in enumerate(sizes):
            tuner = Tuner(ops, cache, seconds / (len(sizes) - 1) if turn else seconds)
            for index, call in enumerate(samples):
                report("Tuning kernels", turn * len(samples) + index, len(sizes) * len(samples))
                self._upload_copies(call, batch)
                value = self.frames
                for stage in self.network.stages(self.inputs, call.variant, brief=True).values():
                    tuner.tune(partial(stage, value))
                    value = stage(value)
                self.backend.stream.synchronize()
        cache.save()

    def capture(self, samples: Sequence[Call], report: Report, warm: bool = False) -> None:
        if self.prompts:
            self.prompts.capture()
        # The largest goes first, so that the others fit into its working memory.
        largest_first = sorted(samples, key=lambda call: call.variant, reverse=True)
        graph, cases = None, list(product(self.batch_sizes[::-1], largest_first))
        for batch, call in cases if warm else ():
            self._upload_copies(call, batch)
            self.run_eagerly(Warm(call.variant))  # A kernel must not first be compiled during a capture.
            self.backend.stream.synchronize()
        torch.cuda.empty_cache()
        for index, (batch, call) in enumerate(cases):
            report("Capturing graphs", index, len(cases))
            self._upload_copies(call, batch)
            for variant in (call.variant, Warm(call.variant))[: 1 + warm]:
                graph = self.graphs[variant, batch] = capture(partial(self.run_eagerly, variant), graph)
                if self._tokens:
                    self._tokens.capture((variant, batch), partial(self._stages, variant), self.frames, graph)
                self.run_batch(variant)
        self.is_polled = not self._tokens

    def _upload_copies(self, call: Call, batch: int) -> None:
        self.slots[0].write(call)
        assert batch == 1 or self.slots[0].fits_lane
        self.load(*self.slots[:1] * batch)
