"""pi0-FAST's tensors: PaliGemma's, with its language head."""

from dataclasses import dataclass
from pathlib import Path

from qi_models.paligemma import tensors as paligemma
from qi_models.paligemma.tensors import EMBEDDING, Backbone
from qi_models.processor import Capacity
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, expect

HEAD = "paligemma_with_expert.paligemma.lm_head"
WIDEST = 1024
"""No tensor limits the state or the actions."""


@dataclass(frozen=True)
class Sizes:
    backbone: Backbone
    is_tied: bool = True
    """Whether the embedding is also the head."""

    @property
    def capacity(self) -> Capacity:
        return Capacity(
            self.backbone.vocabulary, self.backbone.vision.patches, WIDEST, WIDEST, reads_state=False
        )

    def shapes(self) -> Shapes:
        shapes = self.backbone.shapes()
        return shapes if self.is_tied else shapes | {f"{HEAD}.weight": shapes[f"{EMBEDDING}.weight"]}


def canonical_name(key: str) -> str | None:
    return f"{HEAD}.{key.partition('.lm_head.')[2]}" if ".lm_head." in key else paligemma.canonical_name(key)


def canonical_names(keys: list[str]) -> dict[str, str]:
    stored = paligemma.canonical_names(keys)
    heads = (key for key in keys if ".lm_head." in key and key not in stored.values())
    return stored | {str(canonical_name(key)): key for key in heads}


def check_sizes(shapes: Shapes, source: Path) -> Sizes:
    sizes = Sizes(Backbone.measure(Ruler(shapes, source)), is_tied=f"{HEAD}.weight" not in shapes)
    expect(shapes, sizes.shapes(), source)
    return sizes
