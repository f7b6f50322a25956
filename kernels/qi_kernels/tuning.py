"""Choosing each site's tactic by measurement, once for each GPU and shape.

A tactic is timed inside a short run of the real network, not alone: under dependent launch, what a kernel
costs depends on its neighbours.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from qi_kernels.graphs import capture, median_ms
from qi_kernels.tactics import Site, Tactic
from qi_kernels.tuned import TunedOps

log = logging.getLogger(__name__)
Run = Callable[[], Tensor]
MIN_GAIN = 0.002
MAX_DISAGREEMENT, MAX_CODED_DISAGREEMENT = 0.05, 0.2
"""Tactics differ by rounding alone, which stays far below this. A last bit can tip a rounding to 8 bits."""


class TacticCache:
    """A file's name covers all that its choices depend on. An entry counts only if it names a candidate."""

    def __init__(self, ops: TunedOps, folder: Path) -> None:
        digest = hashlib.sha256(
            repr(
                (ops.gpu, ops.dtype, ops.code, torch.__version__, torch.version.cuda, triton.__version__)
            ).encode()
        )
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        self.ops, self.path = ops, folder / f"tactics-{digest.hexdigest()[:16]}.json"
        try:
            self.entries = dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            self.entries = {}

    def find(self, site: Site) -> Tactic | None:
        return next((t for t in self.ops.candidates(site) if repr(t) == self.entries.get(repr(site))), None)

    def save(self) -> None:
        entries = self.entries | {repr(site): repr(tactic) for site, tactic in self.ops.tactics.items()}
        if entries == self.entries:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps(entries, indent=1))
            draft.replace(self.path)
        except OSError as error:
            log.warning("The next start will tune again, because the cache cannot be written: %s", error)


class Tuner:
    def __init__(self, ops: TunedOps, cache: TacticCache, seconds: float) -> None:
        self.ops, self.cache = ops, cache
        self.deadline = time.monotonic() + seconds
        self._graph: torch.cuda.CUDAGraph | None = None
        torch.cuda.current_blas_handle()  # cuBLAS cannot start up inside a capture.

    def tune(self, run: Run) -> None:
        """Settle every site that `run` visits. Once the time is up, a site gets its first candidate."""
        ops, unsettled = self.ops, []
        ops.visited.clear()
        with compiling(ops):
            run()
        for site in ops.visited:
            if site not in ops.tactics:
                cached = self.cache.find(site)
                ops.tactics[site] = cached or ops.candidates(site)[0]
                if not cached and len(ops.candidates(site)) > 1:
                    unsettled.append(site)
        if time.monotonic() < self.deadline:
            self._compile(unsettled, run)
        for site in unsettled:
            if time.monotonic() < self.deadline:
                self._search(site, run)

    def _compile(self, sites: list[Site], run: Run) -> None:
        """All sites' candidates in one batch, which keeps the cores busy."""
        ops = self.ops
        with compiling(ops):
            for site in sites:
                for tactic in reversed(ops.candidates(site)):
                    ops.tactics[site] = tactic
                    run()

    def _search(self, site: Site, run: Run) -> None:
        ops, expected = self.ops, run().float().clone()
        times: dict[Tactic, float] = {}
        for tactic in ops.candidates(site):
            ops.tactics[site] = tactic
            try:
                took, result = self._time(run)
            except OutOfResources:
                continue
            disagreement = ((result - expected).norm() / expected.norm()).item()
            if times and not disagreement <= (MAX_CODED_DISAGREEMENT if ops.code else MAX_DISAGREEMENT):
                log.warning("%s is left out at %s: its result is off by %.2g", tactic, site, disagreement)
                continue
            times[tactic] = took
            log.debug("%s %s %.4f ms", site, tactic, took)
        good_enough = min(times.values()) * (1 + MIN_GAIN)
        ops.tactics[site] = next(tactic for tactic, took in times.items() if took <= good_enough)

    def _time(self, run: Run) -> tuple[float, Tensor]:
        results = []
        self._graph = capture(lambda: results.append(run()), self._graph)
        return median_ms(self._graph), results[0].float()


@contextmanager
def compiling(ops: TunedOps) -> Iterator[None]:
    """Operations inside run no kernel of ours, but compile them all, on every core."""
    ops.compiled = []
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        ops.compiled = None
