"""The phase that runs once for each prompt. The prompts last used stay in the network's slots."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from qi_kernels.graphs import capture
from qi_models.interface import PromptNetwork
from qi_server.backend import Backend
from qi_server.staging import Slot


class PromptSlots:
    def __init__(self, network: PromptNetwork, backend: Backend) -> None:
        (*_, width), dtype = network.buffers["prompts"]
        self._prompt = torch.zeros(width, dtype=dtype, device=backend.ops.device)
        self._place = torch.zeros(1, dtype=torch.int64, device=backend.ops.device)
        self._run = partial(network.learn, self._prompt, self._place)
        self._places: OrderedDict[bytes, int] = OrderedDict()
        self._count = network.prompt_slots

    def learn(self, calls: Sequence[Slot]) -> None:
        """Before the calls are uploaded, and on their stream. It does not wait for the device."""
        for call in calls:
            prompts = call.arrays["prompts"].reshape(-1, len(self._prompt))
            call.arrays["prompt_slots"][:] = [self._find(prompt) for prompt in prompts]

    def forget(self) -> None:
        self._places.clear()

    def capture(self) -> None:
        self.forget()
        self._run()
        self._run = partial(capture(self._run).replay)

    def _find(self, prompt: NDArray[Any]) -> int:
        if (key := prompt.tobytes()) not in self._places:
            if len(self._places) == self._count:
                self._places.popitem(last=False)
            place = min(set(range(self._count)).difference(self._places.values()))
            self._prompt.copy_(torch.from_numpy(prompt), non_blocking=True)
            self._place.fill_(place)
            self._run()
            self._places[key] = place
        self._places.move_to_end(key)
        return self._places[key]
