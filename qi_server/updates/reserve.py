"""Where a second network is built while the first serves."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from qi_server.backend import Backend

THREAD = "qi-update"
SLACK = 1.1
SMALL_BYTES = 2**20
"""Up to this size, torch takes a tensor's memory from a pool apart."""

Work = Callable[[Backend], None]


def run_on_cpu(backend: Backend, work: Work) -> None:
    """On a thread that ends with the work: a second OpenMP pool that stayed would slow every call."""
    with ThreadPoolExecutor(1, THREAD) as thread:
        thread.submit(work, backend).result()


class Reserve:
    """A stream, and the memory that work on it needs.

    torch caches freed memory for the stream that took it. So the reserve is tensors on this stream, which are
    dropped while the work runs. Unlike a cache, they outlast `empty_cache`.
    """

    def __init__(self, backend: Backend, rehearsal: Work) -> None:
        self._backend = replace(backend, stream=torch.cuda.Stream(backend.stream.device))
        # One thread for good, since cuBLAS takes a workspace for each.
        self._thread = ThreadPoolExecutor(1, THREAD)
        self._sizes: list[int] = []
        self._held: list[Tensor] = []
        torch.cuda.empty_cache()
        self.run(rehearsal)
        most = self._reserved()
        torch.cuda.empty_cache()
        large, small = (SLACK * (then - now) for then, now in zip(most, self._reserved(), strict=True))
        self._sizes = [math.ceil(large), *[SMALL_BYTES] * math.ceil(small / SMALL_BYTES)]
        self._hold()

    def run(self, work: Work) -> None:
        """After all that is queued on the caller's stream. The work must keep none of what it allocates."""
        self._backend.stream.wait_stream(torch.cuda.current_stream())
        self._thread.submit(self._run, work).result()

    def _run(self, work: Work) -> None:
        self._held.clear()
        try:
            with self._backend.active():
                work(self._backend)
        finally:
            self._backend.stream.synchronize()
            # Only if another thread emptied the cache, and took the memory. The next update tries again.
            with suppress(torch.OutOfMemoryError):
                self._hold()

    def _hold(self) -> None:
        with self._backend.active():
            self._held = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in self._sizes]

    def _reserved(self) -> list[int]:
        stats = torch.cuda.memory_stats(self._backend.stream.device)
        return [stats[f"reserved_bytes.{pool}_pool.current"] for pool in ("large", "small")]
