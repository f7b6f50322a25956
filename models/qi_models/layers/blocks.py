"""The transformer block under layer norms, of which the image encoders and the DiT are made."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Ops, Span, Stream, Weight
from qi_models.layers.time import Affine
from qi_models.weights import Loader, Shapes

DIFFUSERS_EPSILON = 1e-5
HIDDEN_UNIT = 64
"""Hidden units that give zero fill each row up to whole cache lines."""
Attend = Callable[[Stream, Weight], Tensor]


class Names(NamedTuple):
    """Of a block's projections."""

    blocks: str
    qkv: tuple[str, ...]
    out: str
    up: str
    down: str


DIFFUSERS = Names(
    "transformer_blocks",
    ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attn1.to_out.0",
    "ff.net.0.proj",
    "ff.net.2",
)


class Stack(NamedTuple):
    depth: int
    width: int
    hidden: int
    heads: int

    def shapes(self, names: Names, norms: Shapes) -> Shapes:
        width = self.width
        block = norms | dict.fromkeys(names.qkv, (3 * width // len(names.qkv), width))
        block |= {names.out: (width, width), names.up: (self.hidden, width), names.down: (width, self.hidden)}
        return {
            f"{names.blocks}.{i}.{name}": shape for i in range(self.depth) for name, shape in block.items()
        }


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
        first: int = 0,
    ) -> None:
        """`norms` has two for each block, and the one that follows. `crossing` blocks project only queries.

        Where nothing later needs the stream's mean, it is `centered` at load, which makes each layer norm an
        RMS norm. `first` is the stored number of the first block.
        """
        self.ops = load.ops
        self.norms = norms
        self._names = names
        self._centered = centered
        self._paired = paired
        self.blocks = [
            load.hold(self._load, load / names.blocks / (first + index), index, index in crossing)
            for index in range(len(norms) // 2)
        ]

    def __call__(self, stream: Stream, attend: Attend, depth: int | None = None) -> Stream:
        for index in range(len(self.blocks))[:depth]:
            stream = self.run(index, stream, attend)
        return stream

    def run(self, index: int, stream: Stream, attend: Attend, moment: int = 0) -> Stream:
        ops, block, (second, following) = self.ops, self.blocks[index](), self.norms[2 * index + 1 :][:2]
        add = ops.add_linear if self._centered else ops.add_linear_centered
        mixed = attend(stream, block.qkv.at(moment))
        stream = add(stream.values, mixed, block.out, second.scale[moment], epsilon=second.epsilon)
        hidden = ops.linear(stream, block.up.at(moment), "gelu")
        return add(stream.values, hidden, block.down, following.scale[moment], epsilon=following.epsilon)

    def _load(self, load: Loader, index: int, is_crossing: bool) -> Block:
        names, (first, second) = self._names, self.norms[2 * index :][:2]
        (up, up_bias), (narrow, bias) = load.affine(names.up), load.affine(names.down)
        spare = -len(up) % HIDDEN_UNIT
        writers = (load.affine(names.out), (F.pad(narrow, (0, spare)), bias))
        out, down = (load.pack(*(center(writer) if self._centered else writer)) for writer in writers)
        qkv = load.after_norm(first.shift, *joined(load, names.qkv[: 1 if is_crossing else 3]), self._paired)
        widen = load.after_norm(second.shift, F.pad(up, (0, 0, 0, spare)), F.pad(up_bias, (0, spare)))
        return Block(qkv, out, widen, down)


def attend_to_all(ops: Ops, heads: int, seen: Span | None = None) -> Attend:
    def attend(stream: Stream, qkv: Weight) -> Tensor:
        q, k, v = ops.linear(stream, qkv).unflatten(-1, (3, heads, -1)).unbind(2)
        return ops.attend(q, k, v, seen)

    return attend


def joined(load: Loader, names: Collection[str]) -> Affine:
    matrices, biases = zip(*map(load.affine, names), strict=True)
    return torch.cat(matrices), torch.cat(biases)


def center(affine: Affine) -> Affine:
    """So that its outputs have a mean of zero."""
    matrix, bias = affine
    return matrix - matrix.mean(0), bias - bias.mean()
