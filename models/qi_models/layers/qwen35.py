"""Qwen3.5's language model. Most layers are gated DeltaNet; the others attend, and gate what they find."""

from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from qi_kernels.delta import DeltaRule, Memory
from qi_kernels.ops import NORM_EPSILON, Span, Stream, Weight
from qi_models.files import Stored, UsualEpsilon
from qi_models.layers.decoder import interleaved_axes, rotary_frequencies
from qi_models.robot import Count
from qi_models.weights import Loader, Shapes, is_norm_weight, under

ROW_UNIT = 64
"""The kernels need DeltaNet's joined projection padded to a multiple of it."""


class Rope(Stored):
    rope_type: Literal["default"] = "default"
    rope_theta: Annotated[FiniteFloat, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)


class Qwen35Config(Stored):
    """The `text_config` that transformers saves."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    layer_types: Annotated[tuple[Literal["linear_attention", "full_attention"], ...], Field(min_length=1)]
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[Count, Field(multiple_of=2)] = 256
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    rope_parameters: Rope
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: UsualEpsilon = NORM_EPSILON

    @model_validator(mode="after")
    def _check_heads(self) -> "Qwen35Config":
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if self.turned % 2:
            raise ValueError(f"partial_rotary_factor turns {self.turned} channels, which make no whole pairs")
        return self

    @property
    def turned(self) -> int:
        """How many of a head's channels RoPE turns."""
        return int(self.head_dim * self.rope_parameters.partial_rotary_factor)

    @property
    def attending(self) -> list[int]:
        return [index for index, kind in enumerate(self.layer_types) if kind == "full_attention"]

    @property
    def convolved(self) -> int:
        """The width of DeltaNet's queries, keys and values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    def shapes(self) -> Shapes:
        width, hidden, heads = self.hidden_size, self.intermediate_size, self.linear_num_value_heads
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        attention: Shapes = {
            "self_attn.q_proj.weight": (2 * queries, width),
            **{f"self_attn.{part}_proj.weight": (keys, width) for part in "kv"},
            **{f"self_attn.{part}_norm.weight": (self.head_dim,) for part in "qk"},
            "self_attn.o_proj.weight": (width, queries),
        }
        delta: Shapes = {
            "linear_attn.in_proj_qkv.weight": (self.convolved, width),
            "linear_attn.in_proj_z.weight": (heads * self.linear_value_head_dim, width),
            **{f"linear_attn.in_proj_{part}.weight": (heads, width) for part in "ba"},
            "linear_attn.conv1d.weight": (self.convolved, 1, self.linear_conv_kernel_dim),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (self.linear_value_head_dim,),
            "linear_attn.out_proj.weight": (width, heads * self.linear_value_head_dim),
        }
        common: Shapes = {
            **{f"{kind}_layernorm.weight": (width,) for kind in ("input", "post_attention")},
            **{f"mlp.{part}_proj.weight": (hidden, width) for part in ("gate", "up")},
            "mlp.down_proj.weight": (width, hidden),
        }
        shapes: Shapes = {"embed_tokens.weight": (self.vocab_size, width), "norm.weight": (width,)}
        for index in range(len(self.layer_types)):
            shapes |= under(f"layers.{index}", common | (attention if index in self.attending else delta))
        return shapes

    def head_order(self) -> list[int]:
        """The stored channel for each of a query's or key's. RoPE's pairs then stand half a head apart."""
        pairs, middle = self.turned // 2, (self.turned + self.head_dim) // 2
        low, high = range(pairs), range(pairs, self.turned)
        return [*low, *range(self.turned, middle), *high, *range(middle, self.head_dim)]


def is_scale(name: str, prefix: str) -> bool:
    """Whether a norm multiplies by it as it is. A Qwen3.5 under `prefix` adds one, except in DeltaNet."""
    return is_norm_weight(name) and (not name.startswith(prefix) or ".linear_attn." in name)


class Past(NamedTuple):
    """What the layers keep of the tokens that they have read."""

    keys: Tensor
    """[attending layers, batch, positions, 2 * key heads, head_dim]: keys in `head_order`, then values."""
    memories: dict[int, Memory]
    """By DeltaNet layer. Empty where no token will follow the prompt."""

    def first(self, batch: int, positions: int) -> "Past":
        memories = {index: Memory(*(part[:batch] for part in kept)) for index, kept in self.memories.items()}
        return Past(self.keys[:, :batch, :positions], memories)


class Pass(NamedTuple):
    """A prompt from its start, or one more token."""

    past: Past
    angles: Tensor
    """For each position of `past`."""
    place: Span
    lengths: Tensor | None = None
    """Of the prompts before their padding, if `past` has memories. None for one more token."""


class Attention(NamedTuple):
    qkv: Weight
    head_scales: Tensor
    gate: Weight


class Delta(NamedTuple):
    joined: Weight
    rule: DeltaRule


class Layer(NamedTuple):
    mixer: Attention | Delta
    out: Weight
    gate_up: Weight
    down: Weight


class Qwen35:
    def __init__(self, load: Loader, config: Qwen35Config) -> None:
        self.ops, self.config = load.ops, config
        self.embed = load.table("embed_tokens")
        layers = [load / "layers" / index for index in range(len(config.layer_types))]
        self.layers = [load.hold(self._load_layer, layer, index) for index, layer in enumerate(layers)]
        kinds = ("input", "post_attention")
        self.scales = [1 + layer.floats(f"{kind}_layernorm.weight") for layer in layers for kind in kinds]
        self.scales.append(1 + load.floats("norm.weight"))

        rope, pairs = config.rope_parameters, config.head_dim // 2
        frequencies = rotary_frequencies(config.turned, rope.rope_theta)
        self._frequencies = F.pad(frequencies, (0, pairs - len(frequencies))).to(self.ops.device)
        self._axes = torch.tensor(interleaved_axes(pairs, rope.mrope_section), device=self.ops.device)

    def angles(self, positions: Tensor) -> Tensor:
        """RoPE's table, from each token's time, row and column: [..., 3]. They may be a call's data."""
        angles = positions.to(self.ops.device).index_select(-1, self._axes) * self._frequencies
        return torch.stack([angles.cos(), angles.sin()])

    def new_past(self, batch: int, positions: int, decodes: bool = False) -> Past:
        ops, config = self.ops, self.config
        heads = (2 * config.num_key_value_heads, config.head_dim)
        matrices = (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim)
        memories = {
            index: Memory(
                torch.zeros(batch, *matrices, device=ops.device),
                torch.zeros(batch, config.linear_conv_kernel_dim - 1, config.convolved, device=ops.device),
            )
            for index in range(len(self.layers))
            if decodes and index not in config.attending
        }
        return Past(ops.new_cache(len(config.attending), batch, positions, *heads), memories)

    def __call__(self, embedded: Tensor, run: Pass, depth: int | None = None) -> Stream:
        """The stream leaves under the norm that follows its last layer. No token sees a later one."""
        ops = self.ops
        stream = ops.norm(embedded, self.scales[0])
        for index, held in enumerate(self.layers[:depth]):
            layer = held()
            mixed = self._mix(index, layer.mixer, stream, run)
            stream = ops.add_linear(stream.values, mixed, layer.out, self.scales[2 * index + 1])
            hidden = ops.gated_linear(stream, layer.gate_up, "silu")
            stream = ops.add_linear(stream.values, hidden, layer.down, self.scales[2 * index + 2])
        return stream

    def finish(self, stream: Stream) -> Tensor:
        """The hidden states under the final norm, for what is not a projection of the same stream."""
        values = stream.values.float()
        return F.rms_norm(values, values.shape[-1:], self.scales[-1], NORM_EPSILON).to(self.ops.dtype)

    def fill_keys(self, embedded: Tensor, run: Pass, depth: int | None = None) -> None:
        """For when only `past.keys` is wanted: it stops at the last keys among the first `depth` layers."""
        last = max(index for index in self.config.attending if depth is None or index < depth)
        mixer = self.layers[last]().mixer
        assert isinstance(mixer, Attention)
        self._project(last, mixer, self(embedded, run, last), run)

    def _mix(self, index: int, mixer: Attention | Delta, stream: Stream, run: Pass) -> Tensor:
        ops = self.ops
        if isinstance(mixer, Delta):
            joined = ops.linear(stream, mixer.joined)
            return ops.gated_delta(joined, mixer.rule, run.past.memories.get(index), run.lengths)
        q, k, v = self._project(index, mixer, stream, run)
        return ops.attend_gated(q, k, v, ops.linear(stream, mixer.gate, "sigmoid"), run.place, run.place)

    def _project(self, index: int, mixer: Attention, stream: Stream, run: Pass) -> tuple[Tensor, ...]:
        cache = run.past.keys[self.config.attending.index(index)]
        q = self.ops.rotary_qkv(stream, mixer.qkv, run.angles, cache, run.place, scales=mixer.head_scales)
        return q, *cache.chunk(2, 2)

    def _load_layer(self, load: Loader, index: int) -> Layer:
        attends = index in self.config.attending
        gate_up = torch.cat([load.matrix("mlp.gate_proj"), load.matrix("mlp.up_proj")])
        return Layer(
            self._load_attention(load / "self_attn") if attends else self._load_delta(load / "linear_attn"),
            load.pack(load.matrix("self_attn.o_proj" if attends else "linear_attn.out_proj")),
            load.pack(gate_up, paired=len(gate_up)),
            load.pack(load.matrix("mlp.down_proj")),
        )

    def _load_attention(self, load: Loader) -> Attention:
        dim, order = self.config.head_dim, self.config.head_order()
        queries, gates = load.matrix("q_proj").unflatten(0, (-1, 2, dim)).unbind(1)
        turned = {"q": queries, "k": load.matrix("k_proj").unflatten(0, (-1, dim))}
        rows = torch.cat([*turned.values()])[:, order].flatten(0, 1)
        scales = [load.floats(f"{part}_norm.weight").repeat(len(heads), 1) for part, heads in turned.items()]
        qkv = load.pack(torch.cat([rows, load.matrix("v_proj")]), paired=dim)
        return Attention(qkv, 1 + torch.cat(scales)[:, order], load.pack(gates.flatten(0, 1)))

    def _load_delta(self, load: Loader) -> Delta:
        joined = torch.cat([load.matrix(f"in_proj_{part}") for part in ("qkv", "z", "b", "a")])
        rule = DeltaRule(
            taps=load.floats("conv1d.weight")[:, 0].T.contiguous(),
            rates=load.floats("A_log").exp(),
            biases=load.floats("dt_bias"),
            scale=load.floats("norm.weight"),
            key_heads=self.config.linear_num_key_heads,
        )
        return Delta(load.pack(F.pad(joined, (0, 0, 0, -len(joined) % ROW_UNIT))), rule)
