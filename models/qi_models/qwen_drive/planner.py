"""The planner: a token for each waypoint, which attends to the language model's keys and to the others.

Its norms depend on the car's motion as well as on the time, so their tables are made once for each call.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Span, Weight, pick
from qi_models.layers.decoder import rotary_frequencies
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.entry import Entry
from qi_models.weights import Loader

MODULATIONS = 6
"""A shift, a scale and a gate for the attention, and the same for the feed-forward."""


class Layer(NamedTuple):
    qkv: Weight
    gate: Weight
    gate_up: Weight
    out: Weight
    down: Weight
    head_scales: Tensor


class Modulated(NamedTuple):
    """A layer for one call. Its biases, scales and gates have a row for each request and step."""

    layer: Layer
    scales: Tensor
    gates: Tensor


class Planner:
    def __init__(self, load: Loader, config: Config, steps: int, positions: Tensor) -> None:
        """`positions` has one for each place among the keys."""
        ops, expert = load.ops, config.expert_config
        self.ops, self.config, self.entry = ops, config, Entry(load, config, steps)
        layers = [load / "layers" / index for index in range(expert.num_hidden_layers)]
        self.layers = [self._load_layer(layer) for layer in layers]
        self.modulation = ops.pack(torch.cat([layer.matrix("adaln_modulation.1") for layer in layers]))
        self.offsets, self.factors = map(torch.cat, zip(*map(_load_norms, layers), strict=True))
        self.final_scale, self.exit = load.floats("final_layernorm.weight"), load.affine("out_proj")
        self.angles = self._angles(positions).to(ops.device)
        rows = torch.arange(load.batch * steps, dtype=torch.int32).view(-1, steps).T
        self.rows = rows[..., None].repeat(1, 1, config.num_future_points).to(ops.device)
        self.shares = [1 / steps / max(1 - step / steps, config.min_one_minus_t) for step in range(steps)]
        """Each step predicts the whole trajectory, and goes this share of the way there."""

    def __call__(
        self, keys: Tensor, lengths: Tensor, ego: Tensor, noise: Tensor, depth: int | None = None
    ) -> Tensor:
        """`keys` has room for the waypoints' after `lengths`. With `depth`, it takes only one step."""
        constants, conditions = self.entry.prepare(ego)
        layers, waypoints = self._modulate(conditions, depth), noise
        for step, share in enumerate(self.shares[: depth and 1]):
            tokens = self.entry(waypoints, constants[:, step])
            moment = step if len(noise) == 1 else self.rows[step, : len(noise)]
            waypoints = waypoints.lerp(self._predict(tokens, layers, moment, keys, lengths), share)
        return waypoints

    def _predict(
        self, tokens: Tensor, layers: list[Modulated], moment: int | Tensor, keys: Tensor, lengths: Tensor
    ) -> Tensor:
        ops, expert = self.ops, self.config.expert_config
        epsilon, place, seen = expert.rms_norm_eps, Span(lengths), Span(lengths, tokens.shape[1])
        # No projection reads the norm after the last layer, so any scale may stand in for it.
        entering = [pick(each.scales[0], moment) for each in (*layers, layers[0])]
        stream = ops.norm(tokens, entering[0], epsilon)
        for index, (layer, scales, gates) in enumerate(layers):
            cache, qkv = keys[index // expert.layers_per_kv], layer.qkv.at(moment)
            q = ops.rotary_qkv(stream, qkv, self.angles, cache, place, layer.head_scales, epsilon)
            (k, v), opening = cache.chunk(2, 2), ops.linear(stream, layer.gate.at(moment), "sigmoid")
            mixed = ops.attend_gated(q, k, v, opening, seen)
            scale, first, second = (pick(table, moment) for table in (scales[1], *gates))
            stream = ops.add_linear(stream.values, mixed, layer.out, scale, first, epsilon)
            hidden = ops.gated_linear(stream, layer.gate_up.at(moment), "silu")
            stream = ops.add_linear(stream.values, hidden, layer.down, entering[index + 1], second, epsilon)
        # In bf16, a waypoint 50 m ahead would be rounded to a third of a metre.
        normed = F.rms_norm(stream.values.float(), self.final_scale.shape, self.final_scale, epsilon)
        return F.linear(normed, *self.exit)

    def _modulate(self, conditions: Tensor, depth: int | None) -> list[Modulated]:
        ops = self.ops
        raw = ops.linear(conditions.to(ops.dtype).flatten(0, 1)[None], self.modulation)[0]
        by_part = raw.unflatten(1, (len(self.offsets), -1)).transpose(0, 1).contiguous()
        tables = self.offsets.addcmul(self.factors, by_part).unflatten(0, (-1, 2, MODULATIONS // 2))
        shifts = tables[:, :, 0, None].to(ops.dtype).contiguous()

        def shifted(weight: Weight, shift: Tensor) -> Weight:
            """A shift's product is a bias. It leaves `linear` in the order in which the weight is packed."""
            return replace(weight, bias=ops.linear(shift, weight)[0].float())

        modulated = []
        for layer, (first, second), table in zip(self.layers[:depth], shifts, tables, strict=False):
            readers = shifted(layer.qkv, first), shifted(layer.gate, first), shifted(layer.gate_up, second)
            modulated.append(Modulated(Layer(*readers, *layer[3:]), table[:, 1], table[:, 2]))
        return modulated

    def _angles(self, positions: Tensor) -> Tensor:
        """Training rounded each of these to bf16, even the positions, so every precision here does."""
        text = self.config.vlm_config.text_config
        frequencies = rotary_frequencies(text.turned, self.config.expert_config.rope_theta).bfloat16()
        angles = F.pad(positions.bfloat16()[:, None] * frequencies, (0, (text.head_dim - text.turned) // 2))
        return torch.stack([angles.cos(), angles.sin()]).float()

    def _load_layer(self, load: Loader) -> Layer:
        expert, order = self.config.expert_config, self.config.vlm_config.text_config.head_order()
        heads = {"q": expert.num_attention_heads, "k": expert.num_key_value_heads}
        # For each key head: the queries that share it, their gates, its key and its value.
        groups = load.matrix("qkv_proj").unflatten(0, (heads["k"], -1, expert.head_dim))
        parts = groups.split([heads["q"] // heads["k"]] * 2 + [1, 1], 1)
        queries, gates, keys, values = (part.flatten(0, 1) for part in parts)
        qkv = torch.cat([queries[:, order], keys[:, order], values]).flatten(0, 1)
        scales = (load.floats(f"{part}_norm.weight")[order].repeat(count, 1) for part, count in heads.items())
        return Layer(
            load.pack(qkv, paired=expert.head_dim),
            load.pack(gates.flatten(0, 1)),
            load.pack(load.matrix("gate_up_proj"), paired=2 * expert.intermediate_size),
            load.pack(load.matrix("o_proj")),
            load.pack(load.matrix("down_proj")),
            torch.cat([*scales]),
        )


def _load_norms(load: Loader) -> tuple[Tensor, Tensor]:
    """Each table is an offset plus a factor times a product. Scales and gates lie around one."""
    offsets = load.floats("adaln_modulation.1.bias").view(2, MODULATIONS // 2, -1).clone()
    factors = torch.ones_like(offsets)
    factors[:, 1] = torch.stack([load.floats(f"{k}_layernorm.weight") for k in ("input", "post_attention")])
    offsets[:, 1:] += 1
    return (offsets * factors).view(MODULATIONS, 1, -1), factors.view(MODULATIONS, 1, -1)
