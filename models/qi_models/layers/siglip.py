"""The SigLIP image encoder."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.ops import Stream
from qi_models.layers.blocks import Blocks, Names, Norm, Stack, attend_to_all, center
from qi_models.layers.time import Affine
from qi_models.weights import Loader, Shapes, with_biases

SIGLIP = Names(
    "encoder.layers",
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "mlp.fc1",
    "mlp.fc2",
)
NORMS, FINAL_NORM = ("layer_norm1", "layer_norm2"), "post_layernorm"
PATCHES, POSITIONS = "embeddings.patch_embedding", "embeddings.position_embedding.weight"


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
        weights = Stack(self.depth, width, self.hidden, self.heads).shapes(
            SIGLIP, dict.fromkeys(NORMS, (width,))
        )
        weights |= {PATCHES: (width, 3, self.patch, self.patch), FINAL_NORM: (width,)}
        return with_biases(weights) | {POSITIONS: (self.patches, width)}


class Siglip:
    def __init__(self, load: Loader, sizes: SiglipSizes, canvas: Canvas, views: int) -> None:
        self.ops, self.sizes, final = load.ops, sizes, Norm.read(load, FINAL_NORM)
        self.blocks = Blocks(load, SIGLIP, [*read_norms(load, range(sizes.depth)), final], centered=True)
        self.scales, self.final_shift = [norm.scale[0] for norm in self.blocks.norms], final.shift[0]
        self.embedding = self.ops.pack(*center(read_embedding(load, canvas)))
        positions = load.floats(POSITIONS)
        self.positions = (positions - positions.mean(1, keepdim=True)).repeat(views * load.batch, 1, 1)

    def __call__(self, patches: Tensor, depth: int | None = None) -> Stream:
        """The projection that reads the result must add `final_shift`."""
        stream = self.ops.add_linear(self.positions[: len(patches)], patches, self.embedding, self.scales[0])
        return self.blocks(stream, attend_to_all(self.ops, self.sizes.heads), depth)


def read_norms(load: Loader, layers: Iterable[int]) -> list[Norm]:
    return [Norm.read(load / SIGLIP.blocks / index, name) for index in layers for name in NORMS]


def read_embedding(load: Loader, canvas: Canvas) -> Affine:
    kernel, bias = load.affine(PATCHES)
    return F.pad(kernel.flatten(1), (0, canvas.patch_width - 3 * canvas.patch**2)), bias
