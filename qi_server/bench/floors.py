"""The least time that a network's operations and bytes could take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qi_kernels.delta import DeltaRule
from qi_kernels.frames import Canvas
from qi_kernels.ops import Activation, Ops, Stream, Weight
from qi_models.interface import Model, Variant


class Work(NamedTuple):
    """One product or attention. Only weights and keys count as bytes: activations can stay in the cache."""

    operations: int
    """One in 8 bits counts as half."""
    bytes: int


@dataclass(frozen=True)
class Rates:
    tflops: float
    gb_per_s: float

    def floor_ms(self, work: list[Work]) -> float:
        return sum(
            max(part.operations / self.tflops / 1e9, part.bytes / self.gb_per_s / 1e6) for part in work
        )


BOARDS = {"thor": Rates(110, 243), "orin": Rates(30, 173)}
"""In bf16, as the FlashRT project measured them on a Thor T5000 and an AGX Orin."""


class _CountingOps(Ops):
    def __init__(self, served: Ops) -> None:
        super().__init__(torch.device("meta"), served.dtype, served.code)
        self.work: list[Work] = []

    def patchify(self, frames: Tensor, count: int, canvas: Canvas, first: int = 0) -> Tensor:
        return frames.new_empty(len(frames) * count, canvas.patches, canvas.patch_width, dtype=self.dtype)

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        inputs, width = x.scaled if isinstance(x, Stream) else x, len(weight.matrix)
        self.work.append(
            Work((1 if weight.codes_inputs else 2) * inputs.numel() * width, weight.matrix.nbytes)
        )
        return inputs.new_empty(*inputs.shape[:-1], width)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
        self.work.append(Work(4 * q.numel() * k.shape[1], k.nbytes + v.nbytes))
        return q.flatten(2)

    def attend_counted(self, q: Stream, k: Tensor, v: Tensor, log_counts: Tensor) -> Tensor:
        return self.attend(q.scaled, k, v)

    def gated_delta(self, x: Tensor, rule: DeltaRule, *arguments: Any, **options: Any) -> Tensor:
        out = x.new_empty(*x.shape[:2], len(rule.rates) * len(rule.scale))
        self.work.append(Work(6 * out.numel() * rule.key_dim, 0))
        return out

    def convolve(self, x: Tensor, weight: Weight, *arguments: Any, **options: Any) -> Tensor:
        out = super().convolve(x, weight, *arguments, **options)
        self.work.append(Work(2 * out.numel() * weight.matrix[0].numel(), weight.matrix.nbytes))
        return out


def count_work(model: Model, variant: Variant, served: Ops) -> dict[str, list[Work]]:
    """For each stage. Nothing is computed."""
    ops = _CountingOps(served)
    work: dict[str, list[Work]] = {}
    network = model.build(ops)
    inputs = {
        name: torch.empty(shape, dtype=kind, device=ops.device)
        for name, (shape, kind) in network.buffers.items()
    }
    value = torch.empty(1, 0, device=ops.device)
    for name, stage in network.stages(inputs, variant).items():
        ops.work = work[name] = []
        value = stage(value)
    return work
