"""The SigLIP image encoder.

Everything that writes to its residual stream is centred at load. The stream's mean is then always zero, which
makes each layer norm an RMS norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.ops import Stream, Weight
from qi_models.weights import Loader, Shapes, with_biases

HIDDEN_UNIT = 64
"""Hidden units that give zero fill each row up to whole cache lines."""


@dataclass(frozen=True)
class SiglipSizes:
    depth: int
    width: int
    hidden: int
    heads: int
    patch: int
    patches: int

    def shapes(self) -> Shapes:
        width = self.width
        weights: Shapes = {
            "embeddings.patch_embedding": (width, 3, self.patch, self.patch),
            "post_layernorm": (width,),
        }
        layer: Shapes = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
        layer |= {"layer_norm1": (width,), "layer_norm2": (width,)}
        layer |= {"mlp.fc1": (self.hidden, width), "mlp.fc2": (width, self.hidden)}
        weights |= {
            f"encoder.layers.{i}.{name}": shape for i in range(self.depth) for name, shape in layer.items()
        }
        return with_biases(weights) | {"embeddings.position_embedding.weight": (self.patches, width)}


class Layer(NamedTuple):
    qkv: Weight
    out: Weight
    up: Weight
    down: Weight


class Siglip:
    def __init__(self, load: Loader, sizes: SiglipSizes, canvas: Canvas, views: int) -> None:
        self.ops, self.heads = load.ops, sizes.heads
        layers = [load / "encoder.layers" / index for index in range(sizes.depth)]
        self.layers = [load.hold(_load_layer, layer) for layer in layers]
        self.scales = [layer.floats(f"layer_norm{n}.weight") for layer in layers for n in (1, 2)]
        final_scale, self.final_shift = load.affine("post_layernorm")
        self.scales.append(final_scale)

        kernel, bias = load.affine("embeddings.patch_embedding")
        kernel = F.pad(kernel.flatten(1), (0, canvas.patch_width - 3 * canvas.patch**2))
        self.embedding = self.ops.pack(*_centered(kernel, bias))
        positions = load.floats("embeddings.position_embedding.weight")
        self.positions = (positions - positions.mean(1, keepdim=True)).repeat(views * load.batch, 1, 1)

    def __call__(self, patches: Tensor, depth: int | None = None) -> Stream:
        """The projection that reads the result must add `final_shift`."""
        ops = self.ops
        stream = ops.add_linear(self.positions[: len(patches)], patches, self.embedding, self.scales[0])
        for index, held in enumerate(self.layers[:depth]):
            layer = held()
            q, k, v = ops.linear(stream, layer.qkv).unflatten(-1, (3, self.heads, -1)).unbind(2)
            stream = ops.add_linear(stream.values, ops.attend(q, k, v), layer.out, self.scales[2 * index + 1])
            hidden = ops.linear(stream, layer.up, "gelu")
            stream = ops.add_linear(stream.values, hidden, layer.down, self.scales[2 * index + 2])
        return stream


def _load_layer(load: Loader) -> Layer:
    matrices, biases = zip(*(load.affine(f"self_attn.{part}_proj") for part in "qkv"), strict=True)
    up, up_bias = load.affine("mlp.fc1")
    down, down_bias = load.affine("mlp.fc2")
    spare = -len(up) % HIDDEN_UNIT
    return Layer(
        qkv=load.after_norm(load.floats("layer_norm1.bias"), torch.cat(matrices), torch.cat(biases)),
        out=load.pack(*_centered(*load.affine("self_attn.out_proj"))),
        up=load.after_norm(
            load.floats("layer_norm2.bias"), F.pad(up, (0, 0, 0, spare)), F.pad(up_bias, (0, spare))
        ),
        down=load.pack(*_centered(F.pad(down, (0, spare)), down_bias)),
    )


def _centered(matrix: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return matrix - matrix.mean(0), bias - bias.mean()
