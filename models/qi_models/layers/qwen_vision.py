"""The image encoder of Qwen3-VL and Qwen3.5, and where its tokens stand in a chat."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.ops import Stream, Weight
from qi_models.layers.blocks import Blocks, Names, Norm, Stack, center
from qi_models.layers.decoder import origin, rotary_frequencies, rotary_table
from qi_models.weights import Loader, Shapes, under, with_biases

MERGE = 2
"""A square of this many patches a side makes one token."""
QWEN = Names("blocks", ("attn.qkv",), "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")


class Grid(NamedTuple):
    """Of a frame's tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def size(self, patch: int) -> tuple[int, int]:
        return self.rows * MERGE * patch, self.columns * MERGE * patch

    def canvas(self, patch: int, quantized: bool = False) -> Canvas:
        """The frame lies at its top left."""
        return Canvas(max(self.size(patch)), patch, pad=0.0, quantized=quantized)


class TowerSizes(NamedTuple):
    stack: Stack
    out_width: int
    patch: int
    position_side: int
    taps: tuple[int, ...] = ()
    """The layers that also feed the language model's first ones."""

    def shapes(self) -> Shapes:
        width, merged = self.stack.width, MERGE**2 * self.stack.width
        shapes = self.stack.shapes(QWEN, dict.fromkeys(("norm1", "norm2"), (width,)))
        mergers = {"merger": width} | {f"deepstack_merger_list.{i}": merged for i in range(len(self.taps))}
        for name, normed in mergers.items():
            parts: Shapes = {"linear_fc1": (merged, merged), "linear_fc2": (self.out_width, merged)}
            shapes |= under(name, parts | {"norm": (normed,)})
        shapes["patch_embed.proj"] = (width, 3, 2, self.patch, self.patch)
        return with_biases(shapes) | {"pos_embed.weight": (self.position_side**2, width)}


class Layout(NamedTuple):
    """Of one grid's patches, in an order in which those of each token are neighbours."""

    order: Tensor
    positions: Tensor
    angles: Tensor


class Merger(NamedTuple):
    up: Weight
    down: Weight


class Tower:
    def __init__(self, load: Loader, sizes: TowerSizes, grids: Iterable[Grid], views: int) -> None:
        """It takes up to `views` frames of each request at once."""
        self.ops, self.sizes, self.origin = load.ops, sizes, origin(load, views)
        self.head_dim = sizes.stack.width // sizes.stack.heads
        # A tap's norm spans four patches, so it needs each one's mean.
        self.is_centered = not sizes.taps
        table = load.floats("pos_embed.weight").T.unflatten(1, (sizes.position_side, -1))
        table = table - table.mean(0) if self.is_centered else table
        self.layouts = {grid: self._lay_out(grid, table) for grid in grids}

        # A still picture stands for both frames of a video's patch.
        kernel, bias = load.affine("patch_embed.proj")
        spare = Grid(1, 1).canvas(sizes.patch).patch_width - 3 * sizes.patch**2
        embedding = F.pad(kernel.sum(2).flatten(1), (0, spare)), bias
        self.embedding = self.ops.pack(*(center(embedding) if self.is_centered else embedding))
        names = (f"blocks.{index}.norm{n}" for index in range(sizes.stack.depth) for n in (1, 2))
        norms = [Norm.read(load, name) for name in (*names, "merger.norm")]
        self.blocks = Blocks(load, QWEN, norms, centered=self.is_centered, paired=self.head_dim)
        self.merger, self.taps = _load_merger(load / "merger"), {}
        for index, layer in enumerate(sizes.taps):
            norm = Norm.read(tap := load / "deepstack_merger_list" / index, "norm")
            self.taps[layer] = norm, _load_merger(tap, norm.shift[0])

    def __call__(self, patches: Tensor, grid: Grid, depth: int | None = None) -> Tensor:
        """From the patches of the grid's canvas to [1 + taps, all frames' tokens, width].

        The tokens come first, then what is added to them after each language layer.
        """
        ops, layout, first = self.ops, self.layouts[grid], self.blocks.norms[0]
        patches = patches.index_select(1, layout.order)
        cache = patches.new_empty(*patches.shape[:2], 2 * self.sizes.stack.heads, self.head_dim)
        start, positions = self.origin.first(len(patches)), layout.positions.repeat(len(patches), 1, 1)

        def attend(stream: Stream, qkv: Weight) -> Tensor:
            q, (k, v) = ops.rotary_qkv(stream, qkv, layout.angles, cache, start), cache.chunk(2, 2)
            return ops.attend(q, k, v)

        add = ops.add_linear if self.is_centered else ops.add_linear_centered
        stream, tapped = add(positions, patches, self.embedding, first.scale[0]), []
        for index in range(self.sizes.stack.depth)[:depth]:
            stream = self.blocks.run(index, stream, attend)
            if index in self.taps:
                norm, merger = self.taps[index]
                tapped.append(self._merge(merger, norm.start(ops, _as_tokens(stream.values))))
        tokens = _as_tokens(self.blocks.norms[-1].apply(stream.values).to(ops.dtype))
        return torch.cat([self._merge(self.merger, tokens), *tapped])

    def _merge(self, merger: Merger, tokens: Tensor | Stream) -> Tensor:
        return self.ops.linear(self.ops.linear(tokens, merger.up, "exact_gelu"), merger.down)

    def _lay_out(self, grid: Grid, table: Tensor) -> Layout:
        device, size = self.ops.device, [MERGE * n for n in grid]
        places = torch.cartesian_prod(*map(torch.arange, (*grid, MERGE, MERGE)))
        places = MERGE * places[:, :2] + places[:, 2:]
        rows, columns = places.T.to(device)
        positions = F.interpolate(table[None], size, mode="bilinear", align_corners=True)[0, :, rows, columns]
        angles = (places[..., None] * rotary_frequencies(self.head_dim // 2)).flatten(1)
        return Layout(rows * max(size) + columns, positions.T.contiguous(), rotary_table(angles, device))


def lay_out_chat(text_tokens: int, images: Mapping[int, Grid]) -> tuple[Tensor, Tensor]:
    """For each place in a chat, its token, and its time, row and column. In text all three count up together.

    Tokens are numbered through `images`, then the text. Each image follows the text token that is its key.
    """
    numbers = torch.arange(sum(grid.tokens for grid in images.values()) + text_tokens)
    *pictures, text = numbers.split([*(grid.tokens for grid in images.values()), text_tokens])
    following, sources, positions, now = dict(zip(images, pictures, strict=True)), [], [], 0
    for token in range(text_tokens):
        sources.append(text[token, None])
        positions.append(torch.full((1, 3), now))
        now += 1
        if grid := images.get(token):
            sources.append(following[token])
            positions.append(now + F.pad(torch.cartesian_prod(*map(torch.arange, grid)), (1, 0)))
            now += max(grid)
    return torch.cat(sources), torch.cat(positions)


def _load_merger(load: Loader, shift: Tensor | None = None) -> Merger:
    return Merger(load.after_norm(shift, *load.affine("linear_fc1")), load.pack(*load.affine("linear_fc2")))


def _as_tokens(patches: Tensor) -> Tensor:
    return patches.view(1, -1, MERGE**2 * patches.shape[-1])
