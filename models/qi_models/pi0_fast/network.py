"""pi0-FAST: PaliGemma reads the frames and the prompt, then writes the chunk, a likeliest token at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.ops import Span, Stream
from qi_models.interface import Stage
from qi_models.layers.decoder import Context, Decoder, origin, plain_norms, rotary_angles
from qi_models.paligemma.inputs import Inputs
from qi_models.paligemma.tensors import LANGUAGE
from qi_models.pi0_fast.tensors import HEAD, Sizes
from qi_models.processor import Variant, Workload
from qi_models.weights import Loader

BRIEF_DEPTH = 3
LOGITS = 64
"""So many of each step's, evenly spaced, follow its token in the output."""


class Writing(NamedTuple):
    most: int
    stop: int
    skipped: int = 0
    """The positions left out between the prompt and the first token."""


class Progress(NamedTuple):
    """A row for each request."""

    output: Tensor
    written: Tensor
    token: Tensor
    ended: Tensor


class FastNetwork:
    """`limit` ends a call early. Where `forced` is not zero, it is the next token plus one, and the output
    has 0 for that token."""

    def __init__(self, load: Loader, sizes: Sizes, workload: Workload, writing: Writing) -> None:
        # All of this model runs for each token, and is still too large to keep beside the served one.
        load = load if load.resident else replace(load, looped=())
        ops = self.ops = load.ops
        self.sizes, self.writing, gemma, rows = sizes, writing, sizes.backbone.language, writing.most + 1
        self.buffers = workload.buffers | {"limit": ((1,), torch.int32), "forced": ((1, rows), torch.int32)}
        positions = self._positions(workload.largest)
        self.angles = rotary_angles(positions + writing.skipped, gemma.head_dim, ops.device)
        self.later_angles = self.angles[:, writing.skipped :].contiguous()
        self.cache, self.origin = gemma.new_cache(load, positions), origin(load)

        self.inputs, language = Inputs(load, sizes.backbone, workload), load / LANGUAGE
        self.language = Decoder(language, gemma, plain_norms(language, gemma), gemma.depth)
        self.head = load.hold(
            lambda: language.pack(self.inputs.table.whole() if sizes.is_tied else load.matrix(HEAD))
        )

        self.output = torch.zeros(load.batch, rows, 1 + LOGITS, device=ops.device)
        self.finished = torch.zeros(1, dtype=torch.bool, device=ops.device)
        written, token = torch.zeros(2, load.batch, 1, dtype=torch.int64, device=ops.device)
        self.progress = Progress(self.output, written, token, written.bool())

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth, length = BRIEF_DEPTH if brief else None, inputs["prefix_length"]
        caches, progress = self.cache[:, : len(length)], Progress(*(p[: len(length)] for p in self.progress))

        def vision(frames: Tensor) -> Tensor:
            return self.inputs.see(frames, variant.views, depth)

        def language(images: Tensor) -> Tensor:
            prefix = torch.cat([images, self.inputs.read(inputs["tokens"][:, : variant.tokens])], 1)
            start = self.origin.first(len(length))
            context = Context(caches[:, :, : prefix.shape[1]], self.angles, start, Span(length))
            values = self.language(self.language.enter(prefix), context, depth).values
            last = values.take_along_dim(length.long()[:, None, None] - 1, 1)
            for state in progress:
                state.zero_()
            logits = self._logits(self.language.enter(last, len(self.language.layers)))
            self._choose(logits, inputs, progress)
            return logits if brief else progress.output

        def token(_: Tensor) -> Tensor:
            start, cache = (
                (length + progress.written[:, 0] - 1).int(),
                caches[:, :, : self._positions(variant)],
            )
            context = Context(cache, self.later_angles, Span(start), Span(start, 1))
            stream = self.language.enter(self.inputs.read(progress.token))
            logits = self._logits(self.language(stream, context, depth))
            # Tuning compares one run with the next, so it must not move on.
            return logits if brief else self._choose(logits, inputs, progress)

        return {"vision": vision, "language": language, "token": token}

    def _logits(self, stream: Stream) -> Tensor:
        return self.ops.linear(stream, self.head())[:, 0]

    def _choose(self, logits: Tensor, inputs: Mapping[str, Tensor], progress: Progress) -> Tensor:
        output, count, token, ended = progress
        forced, best = inputs["forced"].gather(1, count), logits.argmax(1, keepdim=True)
        token.copy_(torch.where(forced > 0, forced - 1, best))
        some = logits[:, :: logits.shape[1] // LOGITS][:, :LOGITS]
        row = torch.cat([(best * (forced == 0)).float(), some.float()], 1).masked_fill(ended, 0)[:, None]
        output.scatter_(1, count[..., None].expand_as(row), row)
        count += ~ended
        ended |= (token == self.writing.stop) | (count >= inputs["limit"][:, None])
        torch.all(ended, 0, out=self.finished)
        return output

    def _positions(self, variant: Variant) -> int:
        return variant.views * self.sizes.capacity.image_tokens + variant.tokens + self.writing.most
