"""The transformer block under layer norms, of which the image encoder, the mixer and the DiT are made."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Ops, Stream, Weight
from qi_models.groot.tensors import Names
from qi_models.layers.time import Affine
from qi_models.weights import Loader

DIFFUSERS_EPSILON = 1e-5
Attend = Callable[[Stream, Weight], Tensor]


class Norm(NamedTuple):
    """Scale and shift are [moments, width]."""

    scale: Tensor
    shift: Tensor
    epsilon: float

    @classmethod
    def read(cls, load: Loader, name: str, epsilon: float = NORM_EPSILON) -> "Norm":
        scale, shift = load.affine(name)
        return cls(scale[None], shift[None], epsilon)

    def apply(self, values: Tensor) -> Tensor:
        """In full, for what is not a projection of the same rows."""
        return F.layer_norm(values.float(), values.shape[-1:], self.scale[0], self.shift[0], self.epsilon)

    def start(self, ops: Ops, values: Tensor) -> Stream:
        """A stream of `values` under this norm."""
        centered = values.float() - values.mean(-1, keepdim=True, dtype=torch.float32)
        return ops.norm(centered, self.scale[0], epsilon=self.epsilon)._replace(values=values)


class Block(NamedTuple):
    qkv: Weight
    out: Weight
    up: Weight
    down: Weight


class Blocks:
    def __init__(
        self,
        load: Loader,
        names: Names,
        norms: list[Norm],
        *,
        centered: bool = False,
        paired: int = 0,
        crossing: Collection[int] = (),
    ) -> None:
        """`norms` has two for each block, and the one that follows. `crossing` blocks project only queries.

        Where nothing later needs the stream's mean, it is `centered` at load, as SigLIP's is.
        """
        self.ops = load.ops
        self.norms = norms
        self._names = names
        self._centered = centered
        self._paired = paired
        self.blocks = [
            load.hold(self._load, load / names.blocks / index, index, index in crossing)
            for index in range(len(norms) // 2)
        ]

    def run(self, index: int, stream: Stream, attend: Attend, moment: int = 0) -> Stream:
        ops, block, (second, following) = self.ops, self.blocks[index](), self.norms[2 * index + 1 :][:2]
        add = ops.add_linear if self._centered else ops.add_linear_centered
        mixed = attend(stream, block.qkv.at(moment))
        stream = add(stream.values, mixed, block.out, second.scale[moment], epsilon=second.epsilon)
        hidden = ops.linear(stream, block.up.at(moment), "gelu")
        return add(stream.values, hidden, block.down, following.scale[moment], epsilon=following.epsilon)

    def _load(self, load: Loader, index: int, is_crossing: bool) -> Block:
        names, (first, second) = self._names, self.norms[2 * index :][:2]
        writers = (
            center(load.affine(name)) if self._centered else load.affine(name)
            for name in (names.out, names.down)
        )
        out, down = (load.pack(*writer) for writer in writers)
        qkv = load.after_norm(first.shift, *joined(load, names.qkv[: 1 if is_crossing else 3]), self._paired)
        return Block(qkv, out, load.after_norm(second.shift, *load.affine(names.up)), down)


def joined(load: Loader, names: Collection[str]) -> Affine:
    matrices, biases = zip(*map(load.affine, names), strict=True)
    return torch.cat(matrices), torch.cat(biases)


def center(affine: Affine) -> Affine:
    """So that its outputs have a mean of zero."""
    matrix, bias = affine
    return matrix - matrix.mean(0), bias - bias.mean()
