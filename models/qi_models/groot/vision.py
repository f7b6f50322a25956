"""Qwen3-VL's image encoder. Some of its layers feed the language model's first ones, as its last does."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.ops import Stream, Weight
from qi_models.groot.blocks import Blocks, Norm
from qi_models.groot.images import Grid, canvas_for
from qi_models.groot.tensors import MERGE, QWEN, Sizes
from qi_models.layers.decoder import origin, rotary_frequencies, rotary_table
from qi_models.weights import Loader


class Layout(NamedTuple):
    """Of one grid's patches, in an order in which those of each token are neighbours."""

    canvas: Canvas
    order: Tensor
    positions: Tensor
    angles: Tensor


class Merger(NamedTuple):
    up: Weight
    down: Weight


class Vision:
    def __init__(self, load: Loader, sizes: Sizes, grids: Iterable[Grid], views: int) -> None:
        self.ops, self.sizes, self.views, self.origin = load.ops, sizes, views, origin(load, views)
        depth, self.head_dim = sizes.vision.depth, sizes.vision.width // sizes.vision.heads
        table = load.floats("pos_embed.weight").T.unflatten(1, (sizes.position_side, -1))
        self.layouts = {grid: self._lay_out(grid, table) for grid in grids}

        # A still picture stands for both frames of a video's patch.
        kernel, bias = load.affine("patch_embed.proj")
        spare = canvas_for(Grid(1, 1), sizes.patch).patch_width - 3 * sizes.patch**2
        self.embedding = self.ops.pack(F.pad(kernel.sum(2).flatten(1), (0, spare)), bias)
        names = [*(f"blocks.{index}.norm{n}" for index in range(depth) for n in (1, 2)), "merger.norm"]
        self.blocks = Blocks(load, QWEN, [Norm.read(load, name) for name in names], paired=self.head_dim)
        self.merger, self.taps = _load_merger(load / "merger"), {}
        for index, layer in enumerate(sizes.taps):
            norm = Norm.read(tap := load / "deepstack_merger_list" / index, "norm")
            self.taps[layer] = norm, _load_merger(tap, norm.shift[0])

    def __call__(self, frames: Tensor, grid: Grid, depth: int | None = None) -> Tensor:
        """[1 + taps, batch, tokens, width]: the tokens, then what is added to them after each language layer."""
        ops, layout, first = self.ops, self.layouts[grid], self.blocks.norms[0]
        patches = ops.patchify(frames, self.views, layout.canvas).index_select(1, layout.order)
        cache = patches.new_empty(*patches.shape[:2], 2 * self.sizes.vision.heads, self.head_dim)
        start, positions = self.origin.first(len(patches)), layout.positions.repeat(len(frames), 1, 1)

        def attend(stream: Stream, qkv: Weight) -> Tensor:
            q, (k, v) = ops.rotary_qkv(stream, qkv, layout.angles, cache, start), cache.chunk(2, 2)
            return ops.attend(q, k, v)

        stream = ops.add_linear_centered(positions, patches, self.embedding, first.scale[0])
        tapped = []
        for index in range(self.sizes.vision.depth)[:depth]:
            stream = self.blocks.run(index, stream, attend)
            if index in self.taps:
                norm, merger = self.taps[index]
                tapped.append(self._merge(merger, norm.start(ops, _as_tokens(stream.values))))
        tokens = _as_tokens(self.blocks.norms[-1].apply(stream.values).to(ops.dtype))
        return torch.cat([self._merge(self.merger, tokens), *tapped]).unflatten(1, (len(frames), -1))

    def _merge(self, merger: Merger, tokens: Tensor | Stream) -> Tensor:
        return self.ops.linear(self.ops.linear(tokens, merger.up, "exact_gelu"), merger.down)

    def _lay_out(self, grid: Grid, table: Tensor) -> Layout:
        canvas, device, size = canvas_for(grid, self.sizes.patch), self.ops.device, [MERGE * n for n in grid]
        places = torch.cartesian_prod(*map(torch.arange, (*grid, MERGE, MERGE)))
        places = MERGE * places[:, :2] + places[:, 2:]
        rows, columns = places.T.to(device)
        positions = F.interpolate(table[None], size, mode="bilinear", align_corners=True)[0, :, rows, columns]
        return Layout(
            canvas,
            rows * (canvas.side // canvas.patch) + columns,
            positions.T.repeat(self.views, 1, 1),
            rotary_table((places[..., None] * rotary_frequencies(self.head_dim // 2)).flatten(1), device),
        )


def _load_merger(load: Loader, shift: Tensor | None = None) -> Merger:
    return Merger(load.after_norm(shift, *load.affine("linear_fc1")), load.pack(*load.affine("linear_fc2")))


def _as_tokens(patches: Tensor) -> Tensor:
    return patches.view(1, -1, MERGE**2 * patches.shape[-1])
