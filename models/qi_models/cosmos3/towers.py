"""Two Qwen3 towers. Text sees only earlier text; the clip sees itself, and the text's keys in each layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.ops import Span, Stream
from qi_models.cosmos3.clip import Rope
from qi_models.cosmos3.tensors import TEXT
from qi_models.layers.decoder import Context, Decoder, DecoderSizes, Layer, origin, plain_norms, rotary_table
from qi_models.weights import Loader


class LastKeys:
    """A tower's last layer for tokens whose output nothing reads: it ends at their keys and values."""

    def __init__(self, decoder: Decoder, load: Loader) -> None:
        self.ops, last = load.ops, decoder.sizes.depth - 1
        self.weight = decoder.load_heads(layer := load / "layers" / last, last, "kv")
        self.scales = layer.floats("self_attn.k_norm.weight").repeat(decoder.sizes.key_heads, 1)

    def __call__(self, stream: Stream, angles: Tensor, cache: Tensor, place: Span) -> None:
        self.ops.rotary_qkv(stream, self.weight, angles, cache, place, self.scales)


class TextTower:
    def __init__(self, load: Loader, sizes: DecoderSizes, rope: Rope) -> None:
        self.ops, self.sizes, self.origin = load.ops, sizes, origin(load).first(1)
        self.embed_tokens, tower = load.table("embed_tokens"), load / TEXT
        self.frequencies, axes = (part.to(self.ops.device) for part in rope.frequencies(sizes.head_dim))
        self.counts_time = axes == 0
        self.decoder = Decoder(tower, sizes, plain_norms(tower, sizes), sizes.depth - 1)
        self.last_keys = LastKeys(self.decoder, tower)

    def __call__(self, prompt: Tensor) -> Tensor:
        """From a length and padded ids to keys and values: [layers, 1, tokens, 2 * key heads, head_dim]."""
        sizes, length, stream = self.sizes, prompt[0], self.decoder.enter(self.embed_tokens(prompt[None, 1:]))
        places = torch.arange(len(prompt) - 1, device=self.ops.device)[:, None]
        angles = rotary_table((places - length * self.counts_time) * self.frequencies, self.ops.device)
        cache = stream.scaled.new_empty(sizes.depth, 1, len(places), 2 * sizes.key_heads, sizes.head_dim)
        stream = self.decoder(stream, Context(cache, angles, self.origin, self.origin, causal=True))
        self.last_keys(stream, angles, cache[-1], self.origin)
        return cache


class Texts(NamedTuple):
    """One for each request in each branch of guidance."""

    keys: Tensor
    lengths: Tensor


class VideoTower(Decoder):
    def __init__(self, load: Loader, sizes: DecoderSizes, angles: Tensor, branches: int) -> None:
        super().__init__(load, sizes, plain_norms(load, sizes), sizes.depth)
        self.angles, self.origin = rotary_table(angles, self.ops.device).float(), origin(load, branches)
        self.last_keys = LastKeys(self, load)

    def run(self, clips: Tensor, texts: Texts, wanted: int, depth: int | None = None) -> Stream:
        """The last `wanted` tokens of each clip under each of its texts, in the final norm."""
        (rows, room, *heads), tokens, last = texts.keys.shape[1:], clips.shape[1], self.sizes.depth - 1
        cache, start = texts.keys.new_empty(rows, tokens + room, *heads), self.origin.first(rows)
        context = Context([cache] * self.sizes.depth, self.angles, start, Span(texts.lengths, tokens))
        # The branches part only in the first attention, so one norm and projection serve them all.
        stream = self.enter(clips)
        stream = stream._replace(values=stream.values.repeat(rows // len(clips), 1, 1))
        for index in range(last)[:depth]:
            cache[:, tokens:] = texts.keys[index]
            stream = self.run_layer(index, stream, context)

        cache[:, tokens:] = texts.keys[last]
        self.last_keys(self.enter(stream.values[:, :-wanted], last), self.angles, cache, start)
        place = start._replace(offset=tokens - wanted)
        return self.run_layer(
            last, self.enter(stream.values[:, -wanted:], last), context._replace(place=place)
        )

    def attend(self, index: int, layer: Layer, stream: Stream, context: Context) -> Tensor:
        cache, (batch, tokens) = context.cache[index], stream.scaled.shape[:2]
        if batch == len(cache):
            return super().attend(index, layer, stream, context)
        place = context.place.first(batch)
        q = self.ops.rotary_qkv(stream, layer.qkv, context.angles, cache[:batch], place, layer.head_scales)
        cache[batch:, :tokens].unflatten(0, (-1, batch)).copy_(cache[:batch, :tokens])
        k, v = cache.chunk(2, 2)
        return self.ops.attend(q.repeat(len(cache) // batch, 1, 1, 1), k, v, context.seen)
