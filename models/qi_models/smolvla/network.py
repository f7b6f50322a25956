"""SmolVLA: images, text and state fill a key cache once, then an action network reads it at every step."""

import math
from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Span, Stream, Weight
from qi_models.interface import Stage
from qi_models.layers.decoder import Context, Decoder, Layer, origin, plain_norms, rotary_angles
from qi_models.layers.siglip import Siglip
from qi_models.layers.time import embed_times, mix_in_times
from qi_models.processor import Variant, Workload
from qi_models.sampler import Moment, StepCache
from qi_models.smolvla.tensors import CONNECTOR, EMBEDDING, EXPERT, LANGUAGE, VISION, Sizes
from qi_models.weights import Loader

BRIEF_DEPTH = 3
BRIEF_EXPERT_DEPTH = 8
"""More weights than the L2 cache holds."""


class Expert(Decoder):
    """A crossing layer has no keys: it projects the prefix's again, and counts positions from 0."""

    def __init__(self, load: Loader, sizes: Sizes) -> None:
        self.crossing, self.origin = sizes.crossing, origin(load)
        super().__init__(load, sizes.expert, plain_norms(load, sizes.expert), sizes.expert.depth)
        self.rereaders = {
            index: self.ops.pack(
                torch.block_diag(*(load.matrix(f"layers.{index}.self_attn.{part}_proj") for part in "kv"))
            )
            for index in self.crossing
        }

    def reread(self, cache: Tensor, prefix: int) -> list[Tensor]:
        """What each layer attends to."""
        layers = list(cache)
        for index, weight in self.rereaders.items():
            heads = cache[index, :, :prefix]
            layers[index] = self.ops.linear(heads.flatten(2), weight).view(heads.shape)
        return layers

    def load_heads(self, load: Loader, index: int, parts: str = "qkv") -> Weight:
        return super().load_heads(load, index, "q" if index in self.crossing else parts)

    def attend(self, index: int, layer: Layer, stream: Stream, context: Context) -> Tensor:
        if index not in self.crossing:
            return super().attend(index, layer, stream, context)
        cache = context.cache[index]
        q = self.ops.rotary_qkv(
            stream, layer.qkv, context.angles, cache[:, :, :0], self.origin.first(len(cache))
        )
        k, v = cache.chunk(2, 2)
        return self.ops.attend(q, k, v, context.seen)


class SmolVlaNetwork:
    def __init__(self, load: Loader, sizes: Sizes, workload: Workload) -> None:
        ops = self.ops = load.ops
        self.sizes, self.canvas, self.sampler = sizes, workload.canvas, workload.sampler
        self.buffers = workload.buffers | self.sampler.buffers
        llama, positions = sizes.language, self._prefix(workload.largest) + self.sampler.shape[0]
        self.angles = rotary_angles(positions, llama.head_dim, ops.device)
        self.cache, self.origin = llama.new_cache(load, positions), origin(load)

        self.vision = Siglip(load / VISION, sizes.vision, self.canvas, workload.largest.views)
        self.connector = load.pack(load.matrix(CONNECTOR))
        self.embed_tokens = load.table(EMBEDDING)
        self.state = ops.pack(*load.affine("state_proj"))

        # Nothing reads the language model's output, so its last layer ends at keys and values.
        language, last = load / LANGUAGE, llama.depth - 1
        self.language = Decoder(language, llama, plain_norms(language, llama), last)
        self.last_keys = self.language.load_heads(language / "layers" / last, last, "kv")

        times = embed_times(self.sampler.times, sizes.expert.width, *workload.periods).to(ops.device)
        mixer = mix_in_times(load.affine("action_in_proj"), load.affine("action_time_mlp_in"), times)
        self.mix_in, self.mix_out = ops.pack(*mixer), ops.pack(*load.affine("action_time_mlp_out"))
        self.expert = Expert(load / EXPERT, sizes)
        self.head = ops.pack(*load.affine("action_out_proj"))

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        ops, depth, length = self.ops, BRIEF_DEPTH if brief else None, inputs["prefix_length"]
        prefix, width = self._prefix(variant), self.sizes.language.width
        caches, start = self.cache[:, : len(length)], self.origin.first(len(length))

        def vision(frames: Tensor) -> Tensor:
            stream = self.vision(ops.patchify(frames, variant.views, self.canvas), depth)
            return ops.linear(self._shuffle(stream, len(length)), self.connector)

        def language(images: Tensor) -> Tensor:
            text = self.embed_tokens(F.pad(inputs["tokens"][:, : variant.tokens], (0, 1)))
            tokens = torch.cat([images, text], 1) * math.sqrt(width)
            # The state follows the text, before its padding. It sees the text, but the text does not see it.
            state = ops.linear(inputs["state"].to(ops.dtype), self.state)
            tokens.scatter_(1, length.long()[:, None, None].expand_as(state), state)
            cache = caches[:, :, :prefix]
            context = Context(cache, self.angles, start, Span(length), causal=True)
            stream = self.language(self.language.enter(tokens), context, depth)
            ops.rotary_qkv(stream, self.last_keys, self.angles, cache[-1], start)
            return cache

        def action(_: Tensor) -> Tensor:
            cache = self.expert.reread(caches[:, :, : prefix + self.sampler.shape[0]], prefix)
            context = Context(cache, self.angles, Span(length, 1), Span(length, 1), causal=True)
            blocks = partial(self.expert, context=context, depth=BRIEF_EXPERT_DEPTH if brief else None)
            first, last = (self.expert.norms[index].scale[0] for index in (0, -1))
            epsilon = self.sizes.expert.style.epsilon
            step_cache = StepCache(ops, self.sampler, epsilon)

            def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
                hidden = ops.linear(actions, self.mix_in.at(moment), "silu")
                stream = ops.add_linear(None, hidden, self.mix_out, first, epsilon=epsilon)
                return ops.linear(step_cache.run(step, stream, blocks, last), self.head)

            return self.sampler.sample(ops, velocity, inputs, 1 if brief else None)

        return {"vision": vision, "language": language, "action": action}

    def _shuffle(self, stream: Stream, batch: int) -> Tensor:
        """The last norm, then each square of patches as one row."""
        values, square = stream.values.float(), self.sizes.shuffle
        normed = F.layer_norm(
            values, values.shape[-1:], self.vision.scales[-1], self.vision.final_shift, NORM_EPSILON
        )
        across = self.canvas.side // self.canvas.patch // square
        squares = (
            normed.to(self.ops.dtype).view(-1, square, across, square * values.shape[-1]).transpose(1, 2)
        )
        return squares.reshape(batch, -1, square**2 * values.shape[-1])

    def _prefix(self, variant: Variant) -> int:
        return variant.views * self.sizes.capacity.image_tokens + variant.tokens + 1
