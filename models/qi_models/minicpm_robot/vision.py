"""MiniCPM-V's image encoder: SigLIP, with each square of four tokens merged early on, and again at the end.

The patches are put in an order in which those that merge are neighbours, so a merge moves nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.ops import Stream, Weight
from qi_models.layers.blocks import Blocks, Norm, attend_to_all, center, joined
from qi_models.layers.siglip import FINAL_NORM, POSITIONS, SIGLIP, read_embedding, read_norms
from qi_models.minicpm_robot.tensors import MERGER, VISION, WINDOW, WINDOWS, Sizes
from qi_models.weights import Loader


class Merger(NamedTuple):
    norm: Norm
    up: Weight
    down: Weight


class Windows(NamedTuple):
    qkv: Weight
    out: Weight
    merger: Merger


class Vision:
    def __init__(self, load: Loader, sizes: Sizes, views: int) -> None:
        self.ops, self.sizes, self.views = load.ops, sizes, views
        tower, middle = load / VISION, sizes.config.vlm_config.insert_layer_id + 1
        early = [*read_norms(tower, range(middle)), Norm.read(load / WINDOWS, "layer_norm1")]
        late = [*read_norms(tower, range(middle, sizes.vision.depth)), Norm.read(tower, FINAL_NORM)]
        # The first merge has one norm across four tokens, which sees how their means differ.
        self.early = Blocks(tower, SIGLIP, early)
        self.late = Blocks(tower, SIGLIP, late, centered=True, first=middle)
        self.windows = load.hold(_load_windows, load / WINDOWS, early[-1])
        self.merger = load.hold(_load_merger, load / MERGER, False)

        across, device = sizes.side // sizes.vision.patch, self.ops.device
        squares = torch.arange(across**2).view(across // 4, 2, 2, across // 4, 2, 2)
        order = squares.permute(0, 3, 1, 4, 2, 5).flatten()
        learned = _learned_positions(across, math.isqrt(sizes.vision.patches))[order]
        self.order = order.to(device)
        self.positions = tower.floats(POSITIONS)[learned.to(device)].repeat(views * load.batch, 1, 1)
        self.embedding = self.ops.pack(*read_embedding(tower, sizes.canvas))

    def __call__(self, frames: Tensor, depth: int | None = None) -> Tensor:
        """[batch, the tokens of all views, width]"""
        ops, attend = self.ops, attend_to_all(self.ops, self.sizes.vision.heads)
        patches = ops.patchify(frames, self.views, self.sizes.canvas).index_select(1, self.order)
        positions, scale = self.positions[: len(patches)], self.early.norms[0].scale[0]
        stream = self.early(ops.add_linear_centered(positions, patches, self.embedding, scale), attend, depth)
        stream = self.late(self._merge_windows(stream), attend, depth)
        merger = self.merger()
        hidden = ops.linear(
            self._merge(merger, self.late.norms[-1].apply(stream.values)), merger.up, "exact_gelu"
        )
        tokens = ops.linear(hidden, merger.down)
        return tokens.view(-1, self.views * self.sizes.image_tokens, tokens.shape[2])

    def _merge_windows(self, stream: Stream) -> Stream:
        """A window's tokens attend to one another, and then become one: their mean, and what an MLP adds."""
        ops, windows, scale = self.ops, self.windows(), self.late.norms[0].scale[0]
        qkv = ops.linear(stream, windows.qkv.at(0)).unflatten(2, (3, self.sizes.vision.heads, -1))
        q, k, v = qkv.view(-1, WINDOW, *qkv.shape[2:]).unbind(2)
        mixed = ops.attend(q, k, v).reshape(stream.values.shape)
        values = ops.add_linear(stream.values, mixed, windows.out, scale).values
        means = values.float().unflatten(1, (-1, WINDOW)).mean(2)
        hidden = ops.linear(self._merge(windows.merger, values), windows.merger.up, "gelu")
        return ops.add_linear(means - means.mean(2, keepdim=True), hidden, windows.merger.down, scale)

    def _merge(self, merger: Merger, tokens: Tensor) -> Tensor:
        return merger.norm.apply(tokens.reshape(len(tokens), -1, WINDOW * tokens.shape[2])).to(self.ops.dtype)


def _learned_positions(across: int, learned: int) -> Tensor:
    """Each patch's row of a table that was learned for another number across."""
    line = torch.arange(across) * learned // across
    return (line[:, None] * learned + line).flatten()


def _load_windows(load: Loader, norm: Norm) -> Windows:
    qkv = load.after_norm(norm.shift, *joined(load, SIGLIP.qkv))
    return Windows(qkv, load.pack(*load.affine(SIGLIP.out)), _load_merger(load, True))


def _load_merger(load: Loader, centered: bool) -> Merger:
    down = load.affine("linear_2")
    up = load.pack(*load.affine("linear_1"))
    return Merger(Norm.read(load, "pre_norm"), up, load.pack(*(center(down) if centered else down)))
