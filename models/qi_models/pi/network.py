"""pi0 and pi0.5: images and text fill a key cache once, then an action network reads it at every step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.ops import Span, pick
from qi_models.interface import Stage
from qi_models.layers.gemma import Context, Gemma, plain_norms, rotary_angles
from qi_models.layers.siglip import Siglip
from qi_models.pi.embedding import Pi0Embedding, Pi05Embedding, embed_times
from qi_models.pi.tensors import EMBEDDING, EXPERT, LANGUAGE, PROJECTOR, VISION, Sizes
from qi_models.sampler import Euler, Moment, StepCache
from qi_models.weights import Loader

BRIEF_DEPTH = 3
BRIEF_STEPS = 2
"""pi0's first step has one more row than the others."""
BRIEF_EXPERT_DEPTH = 8
"""More weights than the L2 cache holds."""


class Variant(NamedTuple):
    """Absent cameras and padding cost nothing: positions count only real tokens, so they can be left out."""

    views: int
    tokens: int


@dataclass(frozen=True)
class Workload:
    canvas: Canvas
    largest: Variant
    sampler: Euler
    periods: tuple[float, float]


class PiNetwork:
    def __init__(self, load: Loader, sizes: Sizes, workload: Workload) -> None:
        ops = self.ops = load.ops
        self.sizes, self.workload, self.sampler = sizes, workload, workload.sampler
        self.buffers = {
            "tokens": ((1, workload.largest.tokens), torch.int32),
            "prefix_length": ((1,), torch.int32),
            "state": ((1, 1, sizes.state_width), torch.float32),
            **self.sampler.buffers,
        }
        positions = self._positions(workload.largest)
        angles = rotary_angles(positions, sizes.language.head_dim, ops.device)
        depth = sizes.language.depth
        self.cache = torch.zeros(
            depth, 1, positions, 2, sizes.language.head_dim, device=ops.device, dtype=ops.dtype
        )
        self.origin = Span(torch.zeros(1, device=ops.device, dtype=torch.int32))

        self.embed_tokens = load.table(EMBEDDING)
        self.vision = Siglip(load / VISION, sizes.vision, workload.canvas, workload.largest.views)
        self.projector = load.after_norm(self.vision.final_shift, *load.affine(PROJECTOR))

        # Nothing reads the language model's output, so its last layer ends at keys and values.
        language = load / LANGUAGE
        self.language = Gemma(
            language, sizes.language, plain_norms(language, sizes.language), angles, depth - 1
        )
        self.last_keys = self.language.load_heads(language / "layers" / (depth - 1), depth - 1, "kv")

        times = embed_times(self.sampler.times, sizes.expert.width, *workload.periods).to(ops.device)
        self.embedding = (Pi05Embedding if sizes.family == "pi05" else Pi0Embedding)(
            load, sizes.expert, times
        )
        self.expert = Gemma(load / EXPERT, sizes.expert, self.embedding.norms, angles, depth)
        matrix, bias = load.affine("action_out_proj")
        self.head = load.after_norm(self.expert.norms[-1].shift, matrix, bias.expand(len(times), -1))

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth = BRIEF_DEPTH if brief else None
        length, step_cache = inputs["prefix_length"], StepCache(self.ops, self.sampler)

        def vision(frames: Tensor) -> Tensor:
            patches = self.ops.patchify(frames, variant.views, self.workload.canvas)
            return self.ops.linear(self.vision(patches, depth), self.projector).view(
                1, -1, self.sizes.language.width
            )

        def language(images: Tensor) -> Tensor:
            text = self.embed_tokens(inputs["tokens"][:, : variant.tokens])
            prefix = torch.cat([images, text * math.sqrt(self.sizes.language.width)], 1)
            cache = self.cache[:, :, : prefix.shape[1]]
            stream = self.ops.norm(prefix, self.language.norms[0].scale[0])
            stream = self.language(stream, Context(cache, self.origin, Span(length)), depth)
            self.ops.rotary_qkv(stream, self.last_keys, self.language.angles, cache[-1], self.origin)
            return cache

        def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
            # pi0's state token joins the first step only. It never sees the actions, so its keys stay valid.
            stream = self.embedding(actions, None if step else inputs["state"], moment)
            end = self.embedding.state_tokens + actions.shape[1]
            lead = stream.values.shape[1] - actions.shape[1]
            place = Span(length, self.embedding.state_tokens - lead)
            context = Context(
                self.cache[:, :, : self._positions(variant)], place, Span(length, end), lead, moment
            )
            blocks = partial(self.expert, context=context, depth=BRIEF_EXPERT_DEPTH if brief else None)
            stream = step_cache.run(step, stream, blocks, pick(self.expert.norms[-1].scale, moment))
            return self.ops.linear(stream, self.head.at(moment))[:, lead:]

        def action(_: Tensor) -> Tensor:
            return self.sampler.sample(self.ops, velocity, inputs, BRIEF_STEPS if brief else None)

        return {"vision": vision, "language": language, "action": action}

    def _positions(self, variant: Variant) -> int:
        return variant.views * self.sizes.vision.patches + variant.tokens + 1 + self.sampler.shape[0]
