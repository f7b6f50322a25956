"""MiniCPM-RobotManip: MiniCPM-V reads the frames and the task once, then a DiT attends to the result."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qi_models.interface import Stage
from qi_models.layers.decoder import origin
from qi_models.layers.qwen35 import Pass, Qwen35
from qi_models.minicpm_robot.chat import Chat
from qi_models.minicpm_robot.head import Head
from qi_models.minicpm_robot.tensors import LANGUAGE, Sizes
from qi_models.minicpm_robot.vision import Vision
from qi_models.processor import Variant
from qi_models.sampler import Euler
from qi_models.weights import Loader

BRIEF_DEPTH = 4
"""Enough for each kind of layer."""


class MiniCpmNetwork:
    def __init__(self, load: Loader, sizes: Sizes, chat: Chat, sampler: Euler) -> None:
        self.ops, self.sampler, longest = load.ops, sampler, chat.lengths[-1]
        self.buffers = {
            "tokens": ((1, longest), torch.int32),
            "prefix_length": ((1,), torch.int32),
            "state": ((1, sizes.config.state_dim), torch.float32),
            **sampler.buffers,
        }
        self.vision = Vision(load, sizes, chat.views)
        self.language = Qwen35(load / LANGUAGE, sizes.config.vlm_config.text_config)
        self.head = Head(load, sizes, sampler)
        self.image_places = torch.tensor(chat.image_places, device=self.ops.device)
        # Unlike Qwen's own models, this one counts an image's tokens as it does the text's.
        self.angles = self.language.angles(torch.arange(longest)[:, None].expand(-1, 3))
        self.past, self.origin = self.language.new_past(load.batch, longest), origin(load)

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth, batch = BRIEF_DEPTH if brief else None, len(inputs["state"])

        def vision(frames: Tensor) -> Tensor:
            return self.vision(frames, depth)

        def language(images: Tensor) -> Tensor:
            embedded = self.language.embed(inputs["tokens"][:, : variant.tokens])
            run = Pass(self.past.first(batch, variant.tokens), self.angles, self.origin.first(batch))
            stream = self.language(embedded.index_copy_(1, self.image_places, images), run, depth)
            return self.language.finish(stream)

        def action(tokens: Tensor) -> Tensor:
            predict = self.head.prepare(tokens, inputs["prefix_length"], inputs["state"], depth)
            return self.sampler.sample(self.ops, predict, inputs, 1 if brief else None)

        return {"vision": vision, "language": language, "action": action}
