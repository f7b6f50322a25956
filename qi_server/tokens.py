"""The per-token phase of a network that writes its actions as tokens."""

from collections.abc import Callable
from itertools import cycle

import torch
from torch import Tensor

from qi_models.interface import TokenNetwork


class TokenLoop:
    def __init__(self, network: TokenNetwork, output: Tensor) -> None:
        """`output` is in host memory."""
        self._network, self._output = network, output
        self._finished = torch.zeros(1, dtype=torch.bool, pin_memory=network.output.is_cuda)
        self._is_finished = self._finished.numpy()
        self._events = [torch.cuda.Event() for _ in range(2)] if network.output.is_cuda else []

    def report(self) -> None:
        """Ends each piece of work. The flag goes last, so the output is whole once the host sees it."""
        self._output.copy_(self._network.output, non_blocking=True)
        self._finished.copy_(self._network.finished, non_blocking=True)

    def run_eagerly(self, add_token: Callable[[], None]) -> None:
        while not self._network.finished:
            add_token()

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """The next token is always queued before the host looks at the last, so the GPU never waits for it.

        One run too many is left on the stream. It changes nothing, and the reply does not wait for it.
        """
        earlier = None
        for event in cycle(self._events):
            graph.replay()
            event.record()
            if earlier:
                earlier.synchronize()
                if self._is_finished[0]:
                    return
            earlier = event
