"""The Gemma decoder, with one key head, and with plain or time-adaptive norms."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Span, Stream, Vector, Weight, pick
from qi_models.sampler import Moment
from qi_models.weights import Loader, Shapes, with_biases

ROPE_BASE = 10_000


@dataclass(frozen=True)
class GemmaSizes:
    depth: int
    width: int
    hidden: int
    heads: int
    head_dim: int

    def norm_names(self) -> list[str]:
        """In the order of use."""
        kinds = ("input_layernorm", "post_attention_layernorm")
        return [*(f"layers.{index}.{kind}" for index in range(self.depth) for kind in kinds), "norm"]

    def shapes(self, adaptive: bool = False) -> Shapes:
        width, queries = self.width, self.heads * self.head_dim
        layer = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (self.head_dim, width),
            "self_attn.v_proj": (self.head_dim, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (self.hidden, width),
            "mlp.up_proj": (self.hidden, width),
            "mlp.down_proj": (width, self.hidden),
        }
        shapes: Shapes = {
            f"layers.{i}.{name}.weight": shape for i in range(self.depth) for name, shape in layer.items()
        }
        if adaptive:
            return shapes | with_biases({f"{name}.dense": (3 * width, width) for name in self.norm_names()})
        return shapes | {f"{name}.weight": (width,) for name in self.norm_names()}


class Norm(NamedTuple):
    """Each part is [moments, width]."""

    scale: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None


def plain_norms(load: Loader, sizes: GemmaSizes, moments: int = 1) -> list[Norm]:
    return [Norm((1 + load.floats(f"{name}.weight")).repeat(moments, 1)) for name in sizes.norm_names()]


def adaptive_norms(load: Loader, sizes: GemmaSizes, conditions: Tensor) -> list[Norm]:
    """The conditions are known at load, so the weights that read them are not kept."""
    modulations = (
        F.linear(conditions, *load.affine(f"{name}.dense")).chunk(3, -1) for name in sizes.norm_names()
    )
    return [Norm(1 + scale, shift.contiguous(), gate.contiguous()) for scale, shift, gate in modulations]


def rotary_angles(positions: int, head_dim: int, device: torch.device) -> Tensor:
    angles = torch.arange(positions)[:, None] * (1 / ROPE_BASE ** (torch.arange(0, head_dim, 2) / head_dim))
    return torch.stack([angles.cos(), angles.sin()]).to(device)


class Context(NamedTuple):
    """Where one pass's tokens stand, and what they attend to."""

    cache: Tensor
    """[layers, batch, positions, 2, head_dim]"""
    place: Span
    seen: Span
    lead: int = 0
    moment: Moment = 0


class Layer(NamedTuple):
    qkv: Weight
    out: Weight
    gate_up: Weight
    down: Weight


class Gemma:
    def __init__(
        self, load: Loader, sizes: GemmaSizes, norms: list[Norm], angles: Tensor, depth: int
    ) -> None:
        """Loads the first `depth` layers."""
        self.ops, self.norms, self.angles, self.head_dim = load.ops, norms, angles, sizes.head_dim
        self.layers = [load.hold(self._load_layer, load / "layers" / index, index) for index in range(depth)]

    def __call__(self, stream: Stream, context: Context, depth: int | None = None) -> Stream:
        """`stream` comes under the first norm's scale, and leaves under that of the norm that follows."""
        ops, moment = self.ops, context.moment
        for index, held in enumerate(self.layers[:depth]):
            layer, cache = held(), context.cache[index]
            first, second, following = self.norms[2 * index : 2 * index + 3]
            q = ops.rotary_qkv(stream, layer.qkv.at(moment), self.angles, cache, context.place)
            mixed = ops.attend(q, cache[:, :, :1], cache[:, :, 1:], context.seen, context.lead)
            stream = ops.add_linear(
                stream.values, mixed, layer.out, pick(second.scale, moment), _gate(first, moment)
            )
            hidden = ops.gated_linear(stream, layer.gate_up.at(moment))
            stream = ops.add_linear(
                stream.values, hidden, layer.down, pick(following.scale, moment), _gate(second, moment)
            )
        return stream

    def load_heads(self, load: Loader, index: int, parts: str) -> Weight:
        matrix = torch.cat([load.matrix(f"self_attn.{part}_proj") for part in parts])
        return load.after_norm(self.norms[2 * index].shift, matrix, paired=self.head_dim)

    def _load_layer(self, load: Loader, index: int) -> Layer:
        gate_up = torch.cat([load.matrix("mlp.gate_proj"), load.matrix("mlp.up_proj")])
        return Layer(
            qkv=self.load_heads(load, index, "qkv"),
            out=self.ops.pack(load.matrix("self_attn.o_proj")),
            gate_up=load.after_norm(self.norms[2 * index + 1].shift, gate_up, paired=len(gate_up)),
            down=self.ops.pack(load.matrix("mlp.down_proj")),
        )


def _gate(norm: Norm, moment: Moment) -> Vector | None:
    return None if norm.gate is None else pick(norm.gate, moment)
