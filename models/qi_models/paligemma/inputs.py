"""How frames and tokens enter PaliGemma's language model."""

import math

from torch import Tensor

from qi_models.layers.siglip import Siglip
from qi_models.paligemma.tensors import EMBEDDING, PROJECTOR, VISION, Backbone
from qi_models.processor import Workload
from qi_models.weights import Loader


class Inputs:
    def __init__(self, load: Loader, sizes: Backbone, workload: Workload) -> None:
        self.ops, self.canvas, self.width = load.ops, workload.canvas, sizes.language.width
        self.table = load.table(EMBEDDING)
        self.vision = Siglip(load / VISION, sizes.vision, workload.canvas, workload.largest.views)
        self.projector = load.after_norm(self.vision.final_shift, *load.affine(PROJECTOR))

    def see(self, frames: Tensor, views: int, depth: int | None) -> Tensor:
        patches = self.ops.patchify(frames, views, self.canvas)
        tokens = self.ops.linear(self.vision(patches, depth), self.projector)
        return tokens.view(-1, views * self.canvas.patches, self.width)

    def read(self, tokens: Tensor) -> Tensor:
        return self.table(tokens) * math.sqrt(self.width)
