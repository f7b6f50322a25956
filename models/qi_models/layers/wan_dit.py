"""Wan's diffusion transformer. Its times are known at load, and so is every modulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Stream, Weight
from qi_models.weights import Loader, Shapes, with_biases

BASE = 10_000
"""Of the frequencies, for both time and position."""


@dataclass(frozen=True)
class DitSizes:
    depth: int
    width: int
    hidden: int
    heads: int
    head_dim: int
    text_width: int
    time_width: int

    def shapes(self) -> Shapes:
        """All but the input's projection and the head."""
        width, heads = self.width, self.heads * self.head_dim
        linears: Shapes = {"norm3": (width,), "ffn.0": (self.hidden, width), "ffn.2": (width, self.hidden)}
        others: Shapes = {"modulation": (1, 6, width)}
        for kind in ("self_attn", "cross_attn"):
            linears |= {f"{kind}.{part}": (heads, width) for part in "qkv"} | {f"{kind}.o": (width, heads)}
            others |= {f"{kind}.norm_{part}.weight": (heads,) for part in "qk"}
        layer = with_biases(linears) | others
        embeddings: Shapes = {
            "text_embedding.0": (width, self.text_width),
            "text_embedding.2": (width, width),
            "time_embedding.0": (width, self.time_width),
            "time_embedding.2": (width, width),
            "time_projection.1": (6 * width, width),
        }
        return with_biases(embeddings) | {
            f"blocks.{index}.{name}": shape for index in range(self.depth) for name, shape in layer.items()
        }


def rotary_angles(grid: Sequence[int], head_dim: int, device: torch.device) -> Tensor:
    """For a line of tokens, or for frames, rows and columns, which share out a head's pairs."""
    share = head_dim // 2 // len(grid)
    pairs = [head_dim // 2 - share * (len(grid) - 1), *[share] * (len(grid) - 1)]
    places = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    angles = torch.cat([p.reshape(-1, 1) * _frequencies(n) for p, n in zip(places, pairs, strict=True)], 1)
    return torch.stack([angles.cos(), angles.sin()], -1).float().to(device)


class Modulation(NamedTuple):
    """Each part is [moments, width]."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


class Projection(NamedTuple):
    weight: Weight
    scales: Tensor


class Layer(NamedTuple):
    """What follows the self-attention."""

    out: Weight
    cross_q: Projection
    cross_out: Weight
    up: Weight
    down: Weight


class Context(NamedTuple):
    """What the cross-attention reads."""

    cache: Tensor
    """[layers, batch, keys, 2, heads, head_dim]"""
    log_counts: Tensor
    """[batch, keys in use]"""


class Pass(NamedTuple):
    """Tokens that attend to all of `cache`, whose last positions are their own."""

    cache: Tensor
    """[layers, batch, positions, 2, heads, head_dim]"""
    angles: Tensor
    context: Context
    moment: int
    keys_only: bool = False
    """Nothing reads the output, so the last layer ends at its keys and values."""


class WanDit:
    def __init__(self, load: Loader, sizes: DitSizes, times: Sequence[float], has_head: bool = True) -> None:
        """Without `has_head`, every pass is `keys_only`, and what that leaves unused is not loaded."""
        ops = self.ops = load.ops
        self.sizes = sizes
        angles = (
            torch.tensor(times, dtype=torch.float32)[:, None] * 1000 * _frequencies(sizes.time_width // 2)
        )
        waves = torch.cat([angles.cos(), angles.sin()], 1).float().to(ops.device)
        hidden = F.silu(F.linear(waves, *load.affine("time_embedding.0")))
        self.times = F.linear(hidden, *load.affine("time_embedding.2"))
        shared = F.linear(F.silu(self.times), *load.affine("time_projection.1")).unflatten(1, (6, -1))

        blocks = [load / "blocks" / index for index in range(sizes.depth)]
        self.modulations: list[Modulation] = []
        for block in blocks:
            parts = (shared + block.floats("modulation")).transpose(0, 1).contiguous()
            self.modulations += [Modulation(shift, 1 + scale, gate) for shift, scale, gate in parts.chunk(2)]
        whole = blocks if has_head else blocks[:-1]
        self.qkv = [
            load.hold(_load_qkv, block, self.modulations[2 * i].shift, "qkv" if i < len(whole) else "kv")
            for i, block in enumerate(blocks)
        ]
        self.layers = [
            load.hold(_load_layer, block, self.modulations[2 * i + 1].shift) for i, block in enumerate(whole)
        ]
        self.cross_scales = [block.floats("norm3.weight") for block in whole]
        self.cross_kv = [load.hold(_load_cross_kv, block / "cross_attn") for block in whole]
        self.text_in, self.text_out = (ops.pack(*load.affine(f"text_embedding.{n}")) for n in (0, 2))
        self.final_scale = torch.ones_like(self.times)
        """Of the norm before the head, for the owner of such a head to replace."""

    def new_cache(self, positions: int, batch: int = 1) -> Tensor:
        return self.ops.new_cache(
            self.sizes.depth, batch, positions, 2, self.sizes.heads, self.sizes.head_dim
        )

    def read_context(self, rows: Tensor, context: Context, depth: int | None = None) -> None:
        """Makes every layer's keys and values of the text encoder's rows."""
        rows = self.ops.linear(self.ops.linear(rows, self.text_in, "gelu"), self.text_out)
        for held, cache in zip(self.cross_kv[:depth], context.cache, strict=False):
            self.ops.normed_qkv(rows, *held(), None, cache[:, : rows.shape[1]])

    def embed(self, tokens: Tensor, weight: Weight, moment: int) -> Stream:
        return self.ops.add_linear_centered(None, tokens, weight, self.modulations[0].scale[moment])

    def __call__(self, stream: Stream, at: Pass, depth: int | None = None) -> Stream:
        """With `depth`, only so many layers come before the last."""
        ops, moment, own = self.ops, at.moment, len(at.angles)
        last, log_counts = len(self.qkv) - 1, at.context.log_counts
        for index in [*range(last)[:depth], last]:
            (qkv, scales), cache, is_last = self.qkv[index](), at.cache[index], index == last
            q = ops.normed_qkv(stream, qkv.at(moment), scales, at.angles, cache[:, -own:])
            if is_last and at.keys_only:
                break
            layer, (first, second) = self.layers[index](), self.modulations[2 * index : 2 * index + 2]
            mixed = ops.attend(q, cache[:, :, 0], cache[:, :, 1])
            stream = ops.add_linear_centered(
                stream.values, mixed, layer.out, self.cross_scales[index], first.gate[moment]
            )
            k, v = at.context.cache[index, :, : log_counts.shape[1]].unbind(2)
            mixed = ops.attend_counted(ops.add_linear(None, stream, *layer.cross_q), k, v, log_counts)
            stream = ops.add_linear_centered(stream.values, mixed, layer.cross_out, second.scale[moment])
            hidden = ops.linear(stream, layer.up.at(moment), "gelu")
            following = self.final_scale if is_last else self.modulations[2 * index + 2].scale
            stream = ops.add_linear_centered(
                stream.values, hidden, layer.down, following[moment], second.gate[moment]
            )
        return stream


def _frequencies(count: int) -> Tensor:
    return BASE ** -(torch.arange(count, dtype=torch.float64) / count)


def _joined(load: Loader, parts: str) -> tuple[Tensor, Tensor]:
    return torch.cat([load.matrix(p) for p in parts]), torch.cat([load.floats(f"{p}.bias") for p in parts])


def _load_qkv(block: Loader, shift: Tensor, parts: str) -> Projection:
    load = block / "self_attn"
    scales = torch.stack([load.floats(f"norm_{part}.weight") for part in parts[:-1]])
    return Projection(load.after_norm(shift, *_joined(load, parts)), scales)


def _load_cross_kv(load: Loader) -> Projection:
    return Projection(load.pack(*_joined(load, "kv")), load.floats("norm_k.weight")[None])


def _load_layer(load: Loader, shift: Tensor) -> Layer:
    def read(name: str, shift: Tensor | None = None) -> Weight:
        return load.after_norm(shift, load.matrix(name), load.floats(f"{name}.bias"))

    return Layer(
        out=read("self_attn.o"),
        cross_q=Projection(
            read("cross_attn.q", load.floats("norm3.bias")), load.floats("cross_attn.norm_q.weight")
        ),
        cross_out=read("cross_attn.o"),
        up=read("ffn.0", shift),
        down=read("ffn.2"),
    )
