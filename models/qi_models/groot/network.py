"""GR00T N1.7: Qwen3-VL reads the frames and the task once, then a DiT attends to the result at every step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qi_models.groot.dit import Dit
from qi_models.groot.language import Language
from qi_models.groot.processor import Variant, Workload
from qi_models.groot.tensors import VISION, Sizes
from qi_models.interface import Stage
from qi_models.layers.qwen_vision import Grid, Tower
from qi_models.weights import Loader

BRIEF_DEPTH = 4
"""Enough for each kind of the DiT's blocks, and for more weights than the L2 cache holds."""


class GrootNetwork:
    def __init__(self, load: Loader, sizes: Sizes, workload: Workload) -> None:
        self.ops, self.sizes, self.sampler = load.ops, sizes, workload.sampler
        self.buffers = {
            "tokens": ((1, workload.tokens), torch.int32),
            "text_length": ((1,), torch.int32),
            "state": ((1, 1, sizes.state_width), torch.float32),
            **self.sampler.buffers,
        }
        self.views = workload.views
        self.vision = Tower(load / VISION, sizes.tower, workload.grids, workload.views)
        self.language = Language(load, sizes, workload)
        self.dit = Dit(load, sizes, self.sampler)

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth, length = BRIEF_DEPTH if brief else None, inputs["text_length"]
        grid = Grid(variant.rows, variant.columns)

        def vision(frames: Tensor) -> Tensor:
            patches = self.ops.patchify(frames, self.views, grid.canvas(self.sizes.patch))
            tokens = self.vision(patches, grid, 1 + min(self.sizes.taps, default=0) if brief else None)
            return tokens.unflatten(1, (len(length), -1))

        def language(images: Tensor) -> Tensor:
            return self.language(images, inputs["tokens"][:, : variant.tokens], length, grid, depth)

        def action(tokens: Tensor) -> Tensor:
            images, text = tokens[:, : -variant.tokens], tokens[:, -variant.tokens :]
            velocity = self.dit.prepare(images, text, length, inputs["state"], depth)
            return self.sampler.sample(self.ops, velocity, inputs, 1 if brief else None)

        return {"vision": vision, "language": language, "action": action}
