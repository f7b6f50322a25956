"""Qwen-Drive that first writes its reasoning, a likeliest token at a time. The planner reads that too."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qi_kernels.delta import Memory
from qi_kernels.ops import Span, Stream
from qi_models.interface import TOKEN_STAGE, Stage, Variant
from qi_models.layers.qwen35 import Pass, Past
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.network import BRIEF_DEPTH, DriveNetwork, Workload
from qi_models.qwen_drive.tensors import HEAD
from qi_models.weights import Loader


class Progress(NamedTuple):
    """A row for each request."""

    read: Tensor
    """How many tokens were read since the prompt."""
    token: Tensor
    """The next to read."""
    closed: Tensor
    """How many of the closing tokens were chosen. It is one more once all are read."""
    output: Tensor


class ReasoningNetwork(DriveNetwork):
    """`output` has the waypoints, then each written token plus one, then zeros.

    Where `forced` is not zero, it is the next token plus one, and `output` has zero for that.
    """

    def __init__(self, load: Loader, config: Config, workload: Workload, closing: list[int]) -> None:
        """However the reasoning ends, `closing` ends its turn, as in training."""
        ops, text, written = (
            load.ops,
            config.vlm_config.text_config,
            config.max_reasoning_tokens + len(closing),
        )
        super().__init__(load, config, workload, written)
        self.config, self.values, self.closings = config, 3 * config.num_future_points, len(closing)
        self.buffers["forced"] = ((1, written + 1), torch.int32)
        is_tied = f"{HEAD}.weight" not in load.tensors.shapes
        self.head = load.hold(
            lambda: ops.narrow(ops.pack(self.qwen.embed.whole() if is_tied else load.matrix(HEAD)), False)
        )
        stops = torch.tensor([closing[0], text.eos_token_id])
        self.is_stop = torch.isin(torch.arange(text.vocab_size), stops).to(ops.device)
        self.closing = torch.tensor([*closing, 0, 0], device=ops.device)

        self.output = torch.zeros(load.batch, self.values + written + 1, device=ops.device)
        self.finished = torch.zeros(1, dtype=torch.bool, device=ops.device)
        read, token, closed = torch.zeros(3, load.batch, 1, dtype=torch.int64, device=ops.device)
        self.progress = Progress(read, token, closed, self.output)

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth, length = BRIEF_DEPTH if brief else None, inputs["length"]
        progress = Progress(*(part[: len(length)] for part in self.progress))
        past, layers = self.past.first(len(length), self.angles.shape[1]), self.language_depth(brief)

        def language(images: Tensor) -> Tensor:
            values = self.qwen(*self.prompt(images, inputs), layers).values
            last = values.take_along_dim(length.long()[:, None, None] - 1, 1)
            for state in progress:
                state.zero_()
            logits = self._logits(self.ops.norm(last, self.qwen.scales[-1]))
            self._choose(logits, inputs["forced"], progress)
            return logits

        def ends() -> Tensor:
            return length + progress.read[:, 0].int()

        def token(_: Tensor) -> Tensor:
            # Tuning compares one run with the next, so it must not move on.
            run = Pass(_with_own_memories(past) if brief else past, self.angles, Span(ends()))
            logits = self._logits(self.qwen(self.qwen.embed(progress.token), run, layers))
            if not brief:
                progress.read.add_(progress.closed <= self.closings)
                self._choose(logits, inputs["forced"], progress)
            return logits

        def plan(_: Tensor) -> Tensor:
            waypoints = self.planner(past.keys, ends(), inputs["ego"], inputs["noise"], depth)
            progress.output[:, : self.values] = waypoints.flatten(1)
            return waypoints

        return {
            "vision": lambda frames: self.see(frames, depth),
            "language": language,
            TOKEN_STAGE: token,
            "plan": plan,
        }

    def _logits(self, stream: Stream) -> Tensor:
        return self.ops.linear(stream, self.head())[:, 0]

    def _choose(self, logits: Tensor, forced: Tensor, progress: Progress) -> None:
        (count, token, closed, output), forced = progress, forced.gather(1, progress.read)
        too_soon = self.is_stop & (count < self.config.min_reasoning_tokens)
        best = logits.masked_fill(too_soon, -math.inf).argmax(1, keepdim=True)
        chosen = torch.where(forced > 0, forced - 1, best)
        closes = (closed > 0) | self.is_stop[chosen] | (count >= self.config.max_reasoning_tokens)
        token.copy_(torch.where(closes, self.closing[closed], chosen))
        output.scatter_(1, self.values + count, (best + 1.0).masked_fill(closes | (forced > 0), 0))
        closed.add_(closes).clamp_(max=self.closings + 1)
        torch.all(closed > self.closings, 0, out=self.finished)


def _with_own_memories(past: Past) -> Past:
    return Past(past.keys, {index: Memory(*map(torch.clone, kept)) for index, kept in past.memories.items()})
