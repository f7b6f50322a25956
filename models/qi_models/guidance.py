"""Classifier-free guidance: a network runs under the task and under no text, as one batch."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Guidance:
    scale: float

    @property
    def branches(self) -> int:
        """The task's, then the empty text's."""
        return 1 if self.scale == 1 else 2

    def rows(self, each_branch: Tensor) -> Tensor:
        """From [batch, branches, ...] to the network's batch, which goes branch by branch."""
        return each_branch.transpose(0, 1).flatten(0, 1).contiguous()

    def combine(self, velocities: Tensor) -> Tensor:
        """From the network's batch to [batch, ...], in fp32."""
        by_branch = velocities.float().chunk(self.branches)
        return by_branch[-1].lerp(by_branch[0], self.scale)
