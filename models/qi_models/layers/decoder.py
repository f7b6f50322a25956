"""The decoder of Gemma, Llama and Qwen3, with plain or time-adaptive norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Activation, Span, Stream, Vector, Weight, pick
from qi_models.sampler import Moment
from qi_models.weights import Loader, Shapes, with_biases

ROPE_BASE = 10_000


class Style(NamedTuple):
    activation: Activation
    epsilon: float = NORM_EPSILON
    norm_offset: int = 0
    """What is added to a norm's stored weight."""
    norms_heads: bool = False


GEMMA = Style("gelu", norm_offset=1)


@dataclass(frozen=True)
class DecoderSizes:
    depth: int
    width: int
    hidden: int
    heads: int
    head_dim: int
    key_heads: int = 1
    style: Style = GEMMA

    def norm_names(self) -> list[str]:
        """In the order of use."""
        kinds = ("input_layernorm", "post_attention_layernorm")
        return [*(f"layers.{index}.{kind}" for index in range(self.depth) for kind in kinds), "norm"]

    def shapes(self, adaptive: bool = False) -> Shapes:
        width, queries, keys = self.width, self.heads * self.head_dim, self.key_heads * self.head_dim
        layer: Shapes = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (self.hidden, width),
            "mlp.up_proj": (self.hidden, width),
            "mlp.down_proj": (width, self.hidden),
        }
        if self.style.norms_heads:
            layer |= {f"self_attn.{part}_norm": (self.head_dim,) for part in "qk"}
        shapes: Shapes = {
            f"layers.{i}.{name}.weight": shape for i in range(self.depth) for name, shape in layer.items()
        }
        if adaptive:
            return shapes | with_biases({f"{name}.dense": (3 * width, width) for name in self.norm_names()})
        return shapes | {f"{name}.weight": (width,) for name in self.norm_names()}

    def new_cache(self, load: Loader, positions: int) -> Tensor:
        return load.ops.new_cache(self.depth, load.batch, positions, 2 * self.key_heads, self.head_dim)


class Norm(NamedTuple):
    """Each part is [moments, width]."""

    scale: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None


def plain_norms(load: Loader, sizes: DecoderSizes, moments: int = 1) -> list[Norm]:
    scales = (sizes.style.norm_offset + load.floats(f"{name}.weight") for name in sizes.norm_names())
    return [Norm(scale.repeat(moments, 1)) for scale in scales]


def adaptive_norms(load: Loader, sizes: DecoderSizes, conditions: Tensor) -> list[Norm]:
    """The conditions are known at load, so the weights that read them are not kept."""
    modulations = (
        F.linear(conditions, *load.affine(f"{name}.dense")).chunk(3, -1) for name in sizes.norm_names()
    )
    return [Norm(1 + scale, shift.contiguous(), gate.contiguous()) for scale, shift, gate in modulations]


def rotary_frequencies(dim: int, base: float = ROPE_BASE) -> Tensor:
    return 1 / base ** (torch.arange(0, dim, 2) / dim)


def interleaved_axes(pairs: int, sections: Sequence[int]) -> list[int]:
    """For each pair of channels, whether time, row or column turns it. They take turns while they last."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]


def rotary_table(angles: Tensor, device: torch.device) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()]).to(device)


def rotary_angles(positions: int, head_dim: int, device: torch.device) -> Tensor:
    return rotary_table(torch.arange(positions)[:, None] * rotary_frequencies(head_dim), device)


def origin(load: Loader, each: int = 1) -> Span:
    """For `each` sequences of every request."""
    return Span(torch.zeros(each * load.batch, device=load.ops.device, dtype=torch.int32))


class Context(NamedTuple):
    """Where one pass's tokens stand, and what they attend to."""

    cache: Tensor | Sequence[Tensor]
    """For each layer, [batch, positions, 2 * key heads, head_dim]."""
    angles: Tensor
    place: Span
    seen: Span
    lead: int = 0
    moment: Moment = 0
    causal: bool = False
    """Each token also sees all up to itself."""


class Layer(NamedTuple):
    qkv: Weight
    head_scales: Tensor | None
    out: Weight
    gate_up: Weight
    down: Weight


class Decoder:
    def __init__(self, load: Loader, sizes: DecoderSizes, norms: list[Norm], depth: int) -> None:
        """Loads the first `depth` layers."""
        self.ops, self.sizes, self.norms = load.ops, sizes, norms
        self.layers = [load.hold(self._load_layer, load / "layers" / index, index) for index in range(depth)]

    def __call__(self, stream: Stream, context: Context, depth: int | None = None) -> Stream:
        """`stream` comes under the first norm's scale, and leaves under that of the norm that follows."""
        for index in range(len(self.layers))[:depth]:
            stream = self.run_layer(index, stream, context)
        return stream

    def enter(self, values: Tensor, index: int = 0) -> Stream:
        """Under the norm before that layer; past the last, under the final norm."""
        return self.ops.norm(values, self.norms[2 * index].scale[0], epsilon=self.sizes.style.epsilon)

    def run_layer(self, index: int, stream: Stream, context: Context) -> Stream:
        ops, layer, moment, style = self.ops, self.layers[index](), context.moment, self.sizes.style
        first, second, following = self.norms[2 * index : 2 * index + 3]

        def add(values: Tensor, x: Tensor, weight: Weight, before: Norm, after: Norm) -> Stream:
            scale, gate = pick(after.scale, moment), _gate(before, moment)
            return ops.add_linear(values, x, weight, scale, gate, epsilon=style.epsilon)

        stream = add(stream.values, self.attend(index, layer, stream, context), layer.out, first, second)
        hidden = ops.gated_linear(stream, layer.gate_up.at(moment), activation=style.activation)
        return add(stream.values, hidden, layer.down, second, following)

    def attend(self, index: int, layer: Layer, stream: Stream, context: Context) -> Tensor:
        cache, place, weight = context.cache[index], context.place, layer.qkv.at(context.moment)
        q = self.ops.rotary_qkv(stream, weight, context.angles, cache, place, scales=layer.head_scales)
        k, v = cache.chunk(2, 2)
        return self.ops.attend(q, k, v, context.seen, context.lead, causal=place if context.causal else None)

    def load_heads(self, load: Loader, index: int, parts: str = "qkv") -> Weight:
        matrix = torch.cat([load.matrix(f"self_attn.{part}_proj") for part in parts])
        return load.after_norm(self.norms[2 * index].shift, matrix, paired=self.sizes.head_dim)

    def _load_layer(self, load: Loader, index: int) -> Layer:
        gate_up = torch.cat([load.matrix("mlp.gate_proj"), load.matrix("mlp.up_proj")])
        return Layer(
            qkv=self.load_heads(load, index),
            head_scales=self._load_head_scales(load) if self.sizes.style.norms_heads else None,
            out=load.pack(load.matrix("self_attn.o_proj")),
            gate_up=load.after_norm(self.norms[2 * index + 1].shift, gate_up, paired=len(gate_up)),
            down=load.pack(load.matrix("mlp.down_proj")),
        )

    def _load_head_scales(self, load: Loader) -> Tensor:
        counts = {"q": self.sizes.heads, "k": self.sizes.key_heads}
        return torch.cat([load.floats(f"self_attn.{p}_norm.weight").repeat(n, 1) for p, n in counts.items()])


def _gate(norm: Norm, moment: Moment) -> Vector | None:
    return None if norm.gate is None else pick(norm.gate, moment)
