"""pi0 and pi0.5: images and text fill a key cache once, then an action network reads it at every step."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from qi_kernels.ops import Span, pick
from qi_models.interface import Stage
from qi_models.layers.decoder import Context, Decoder, origin, plain_norms, rotary_angles
from qi_models.layers.time import embed_times
from qi_models.paligemma.inputs import Inputs
from qi_models.paligemma.tensors import EXPERT, LANGUAGE
from qi_models.pi.embedding import Pi0Embedding, Pi05Embedding
from qi_models.pi.tensors import Sizes
from qi_models.processor import Variant, Workload
from qi_models.sampler import Moment, StepCache
from qi_models.weights import Loader

BRIEF_DEPTH = 3
BRIEF_STEPS = 2
"""pi0's first step has one more row than the others."""
BRIEF_EXPERT_DEPTH = 8
"""More weights than the L2 cache holds."""


class PiNetwork:
    def __init__(self, load: Loader, sizes: Sizes, workload: Workload) -> None:
        ops = self.ops = load.ops
        self.sizes, self.sampler = sizes, workload.sampler
        self.buffers = workload.buffers | self.sampler.buffers
        gemma, positions = sizes.backbone.language, self._positions(workload.largest)
        depth, self.angles = gemma.depth, rotary_angles(positions, gemma.head_dim, ops.device)
        self.cache, self.origin = gemma.new_cache(load, positions), origin(load)
        self.inputs = Inputs(load, sizes.backbone, workload)

        # Nothing reads the language model's output, so its last layer ends at keys and values.
        language = load / LANGUAGE
        self.language = Decoder(language, gemma, plain_norms(language, gemma), depth - 1)
        self.last_keys = self.language.load_heads(language / "layers" / (depth - 1), depth - 1, "kv")

        times = embed_times(self.sampler.times, sizes.expert.width, *workload.periods).to(ops.device)
        self.embedding = (Pi05Embedding if sizes.family == "pi05" else Pi0Embedding)(
            load, sizes.expert, times
        )
        self.expert = Decoder(load / EXPERT, sizes.expert, self.embedding.norms, depth)
        matrix, bias = load.affine("action_out_proj")
        self.head = load.after_norm(self.expert.norms[-1].shift, matrix, bias.expand(len(times), -1))

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth = BRIEF_DEPTH if brief else None
        length, step_cache = inputs["prefix_length"], StepCache(self.ops, self.sampler)
        caches, start = self.cache[:, : len(length)], self.origin.first(len(length))

        def vision(frames: Tensor) -> Tensor:
            return self.inputs.see(frames, variant.views, depth)

        def language(images: Tensor) -> Tensor:
            prefix = torch.cat([images, self.inputs.read(inputs["tokens"][:, : variant.tokens])], 1)
            cache = caches[:, :, : prefix.shape[1]]
            context = Context(cache, self.angles, start, Span(length))
            stream = self.language(self.language.enter(prefix), context, depth)
            self.ops.rotary_qkv(stream, self.last_keys, self.angles, cache[-1], start)
            return cache

        def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
            # pi0's state token joins the first step only. It never sees the actions, so its keys stay valid.
            stream = self.embedding(actions, None if step else inputs["state"], moment)
            end = self.embedding.state_tokens + actions.shape[1]
            lead = stream.values.shape[1] - actions.shape[1]
            place = Span(length, self.embedding.state_tokens - lead)
            cache = caches[:, :, : self._positions(variant)]
            context = Context(cache, self.angles, place, Span(length, end), lead, moment)
            blocks = partial(self.expert, context=context, depth=BRIEF_EXPERT_DEPTH if brief else None)
            stream = step_cache.run(step, stream, blocks, pick(self.expert.norms[-1].scale, moment))
            return self.ops.linear(stream, self.head.at(moment))[:, lead:]

        def action(_: Tensor) -> Tensor:
            return self.sampler.sample(self.ops, velocity, inputs, BRIEF_STEPS if brief else None)

        return {"vision": vision, "language": language, "action": action}

    def _positions(self, variant: Variant) -> int:
        return variant.views * self.sizes.capacity.image_tokens + variant.tokens + 1 + self.sampler.shape[0]
