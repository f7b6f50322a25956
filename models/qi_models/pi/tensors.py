"""The tensors of pi0 and pi0.5: PaliGemma's, and those of the action network."""

from dataclasses import dataclass
from pathlib import Path

from qi_models.layers.decoder import DecoderSizes
from qi_models.paligemma.tensors import EXPERT, LANGUAGE, Backbone, measure_gemma
from qi_models.processor import Capacity
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, count_parameters, expect, under, with_biases


@dataclass(frozen=True)
class Sizes:
    family: str
    backbone: Backbone
    expert: DecoderSizes
    action_width: int
    state_width: int

    @property
    def capacity(self) -> Capacity:
        vocabulary, patches = self.backbone.vocabulary, self.backbone.vision.patches
        return Capacity(vocabulary, patches, self.action_width, self.state_width, self.family == "pi0")

    def shapes(self) -> Shapes:
        width, adaptive = self.expert.width, self.family == "pi05"
        projections: Shapes = {
            "action_in_proj": (width, self.action_width),
            "action_out_proj": (self.action_width, width),
            "time_mlp_in": (width, width if adaptive else 2 * width),
            "time_mlp_out": (width, width),
        }
        if not adaptive:
            projections["state_proj"] = (width, self.state_width)
        return self.backbone.shapes() | under(EXPERT, self.expert.shapes(adaptive)) | with_biases(projections)

    def resident_parameters(self) -> int:
        return count_parameters(self.shapes(), ".dense.", f"{LANGUAGE}.layers.{self.expert.depth - 1}.mlp")


def check_sizes(shapes: Shapes, source: Path) -> Sizes:
    ruler, adaptive = Ruler(shapes, source), any(".dense." in name for name in shapes)
    sizes = Sizes(
        "pi05" if adaptive else "pi0",
        Backbone.measure(ruler),
        measure_gemma(ruler, EXPERT),
        action_width=ruler.size("action_in_proj", 1),
        state_width=ruler.size("action_in_proj" if adaptive else "state_proj", 1),
    )
    expect(shapes, sizes.shapes(), source)
    return sizes
