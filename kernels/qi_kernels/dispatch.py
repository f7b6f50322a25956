"""What all tuned operations share: which tactic a site uses, and the way to a kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from qi_kernels.candidates import candidates
from qi_kernels.device import Gpu
from qi_kernels.ops import Ops
from qi_kernels.tactics import Site, Tactic


class Dispatch(Ops):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, gpu: Gpu, code: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, code)
        self.gpu = gpu
        self.tactics: dict[Site, Tactic] = {}
        self.visited: dict[Site, None] = {}
        self.compiled: list[Any] | None = None
        """While this is a list, kernels are compiled into it and not run."""

    def candidates(self, site: Site) -> list[Tactic]:
        return candidates(site, self.gpu)

    def choose(self, site: Site) -> Tactic:
        site = site.rounded()
        self.visited[site] = None
        return self.tactics.get(site) or self.candidates(site)[0]

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options.setdefault("launch_pdl", self.gpu.dependent_launch)
        if self.compiled is None:
            kernel[grid](*arguments, **options)
        else:
            self.compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    def new_cache(self, *shape: int) -> Tensor:
        _require_small(shape[1:])
        return super().new_cache(*shape)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        _require_small(shape)
        return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def floats(self, *shape: int) -> Tensor:
        return self.empty(*shape, dtype=torch.float32)


def _require_small(shape: tuple[int, ...]) -> None:
    """The kernels count elements in 32 bits."""
    if math.prod(shape) >= 2**31:
        raise torch.OutOfMemoryError(f"the kernels cannot address {list(shape)} values; lower max_batch")


def hopper() -> Any:
    """Imported late, because older Tritons lack parts of Gluon."""
    from qi_kernels.gpu.hopper import launch

    return launch
