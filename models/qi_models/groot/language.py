"""Qwen3 over the chat that holds the frames and the task, then the mixer, in which all tokens see each other.

Outside, the images' tokens come first and the text's after them. Only Qwen3 needs them in the chat's order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.ops import Span
from qi_models.groot.processor import Workload
from qi_models.groot.tensors import EMBEDDING, LANGUAGE, MIXER, Sizes
from qi_models.layers.blocks import DIFFUSERS, DIFFUSERS_EPSILON, Blocks, Norm, attend_to_all
from qi_models.layers.decoder import (
    Context,
    Decoder,
    interleaved_axes,
    origin,
    plain_norms,
    rotary_frequencies,
    rotary_table,
)
from qi_models.layers.dit import HEAD
from qi_models.layers.qwen_vision import Grid, lay_out_chat
from qi_models.weights import Loader


class Chat(NamedTuple):
    sources: Tensor
    """For each place in the chat, its token."""
    places: Tensor
    """For each token, its place."""
    angles: Tensor


class Language:
    def __init__(self, load: Loader, sizes: Sizes, workload: Workload) -> None:
        self.ops, self.sizes, self.origin = load.ops, sizes, origin(load)
        self.chats = {grid: self._lay_out(grid, workload) for grid in workload.grids}
        qwen = load / LANGUAGE
        self.embed_tokens = load.table(EMBEDDING)
        self.qwen = Decoder(qwen, sizes.language, plain_norms(qwen, sizes.language), sizes.language.depth)
        self.final_norm, mixer = Norm.read(load / HEAD, "vlln", DIFFUSERS_EPSILON), load / MIXER
        names = (f"{DIFFUSERS.blocks}.{index}.norm{n}" for index in range(sizes.mixer.depth) for n in (1, 3))
        # No norm follows the mixer, so any may stand in for it.
        norms = [*(Norm.read(mixer, name, DIFFUSERS_EPSILON) for name in names), self.final_norm]
        self.mixer = Blocks(mixer, DIFFUSERS, norms)

    def __call__(self, images: Tensor, text: Tensor, length: Tensor, grid: Grid, depth: int | None) -> Tensor:
        """`images` is the image encoder's result, and `text` has `length` ids before its padding."""
        ops, chat, count = self.ops, self.chats[grid], images.shape[2]
        tokens = torch.cat([images[0], self.embed_tokens(text)], 1)
        (batch, total), sizes, start = tokens.shape[:2], self.sizes.language, self.origin.first(len(text))
        cache = [tokens.new_empty(batch, total, 2 * sizes.key_heads, sizes.head_dim)] * sizes.depth
        context = Context(cache, chat.angles, start, start, causal=True)
        stream = self.qwen.enter(tokens.index_select(1, chat.sources[:total]))
        for index in range(sizes.depth)[:depth]:
            if 0 < index < len(images):
                tapped = images[index].to(stream.values.dtype)
                stream = self.qwen.enter(stream.values.index_add(1, chat.places[:count], tapped), index)
            stream = self.qwen.run_layer(index, stream, context)

        # GR00T reads the last layer before Qwen3's own final norm.
        values = self.final_norm.apply(stream.values.index_select(1, chat.places[:total]))
        attend = attend_to_all(ops, self.sizes.mixer.heads, Span(length, count))
        return self.mixer(self.mixer.norms[0].start(ops, values), attend, depth).values.to(ops.dtype)

    def _lay_out(self, grid: Grid, workload: Workload) -> Chat:
        order, positions = lay_out_chat(workload.tokens, dict.fromkeys(workload.openings, grid))
        config = self.sizes.backbone.text_config
        frequencies = rotary_frequencies(self.sizes.language.head_dim, config.rope_theta)
        axes = interleaved_axes(len(frequencies), config.mrope_section)
        angles, device = positions[:, axes] * frequencies, self.ops.device
        return Chat(order.to(device), order.argsort().to(device), rotary_table(angles, device).contiguous())
