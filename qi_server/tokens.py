"""The per-token phase: the stages before it, then one again and again, then any that follow it."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import cycle
from typing import Literal

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from qi_kernels.graphs import capture
from qi_models.interface import TOKEN_STAGE, Stage, TokenNetwork
from qi_models.outputs import run_stages

Stages = Callable[[], Mapping[str, Stage]]
"""Making them gathers a batch's inputs, which each graph has to do for itself."""


class TokenLoop:
    def __init__(self, network: TokenNetwork, output: Tensor) -> None:
        """`output` is in host memory."""
        self._network, self._output = network, output
        self._finished = torch.zeros(1, dtype=torch.bool, pin_memory=network.output.is_cuda)
        self._is_finished = self._finished.numpy()
        self._events = [torch.cuda.Event() for _ in range(2)] if network.output.is_cuda else []
        self._graphs: dict[Hashable, tuple[CUDAGraph, CUDAGraph | None]] = {}

    def begin(self, stages: Stages, frames: Tensor) -> None:
        self._run("before", stages, frames)

    def finish_eagerly(self, stages: Stages, frames: Tensor) -> None:
        while not self._network.finished:
            self._run("token", stages, frames)
        self._run("after", stages, frames)

    def capture(self, key: Hashable, stages: Stages, frames: Tensor, beside: CUDAGraph) -> None:
        """All that follows `begin`, in the working memory of the graph `beside`."""
        token, after = capture(partial(self._run, "token", stages, frames), beside), None
        if list(stages())[-1] != TOKEN_STAGE:
            after = capture(partial(self._run, "after", stages, frames), beside)
        self._graphs[key] = token, after

    def finish(self, key: Hashable) -> None:
        """The next token is always queued before the host looks at the last, so the GPU never waits for it.

        So one run too many is on the stream. It changes nothing, and only later stages wait for it.
        """
        (token, after), earlier = self._graphs[key], None
        for event in cycle(self._events):
            token.replay()
            event.record()
            if earlier:
                earlier.synchronize()
                if self._is_finished[0]:
                    break
            earlier = event
        if after:
            after.replay()
            torch.cuda.current_stream().synchronize()

    def _run(self, phase: Literal["before", "token", "after"], stages: Stages, frames: Tensor) -> None:
        """The flag goes last, so the output is whole once the host sees it."""
        named, batch = stages(), len(frames)
        at, each = list(named).index(TOKEN_STAGE), list(named.values())
        run_stages({"before": each[:at], "token": [each[at]], "after": each[at + 1 :]}[phase], frames)
        self._output[:batch].copy_(self._network.output[:batch], non_blocking=True)
        self._finished.copy_(self._network.finished, non_blocking=True)
