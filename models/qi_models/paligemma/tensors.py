"""The names, shapes and sizes of PaliGemma's tensors in a pi checkpoint."""

import math
import re
from dataclasses import dataclass, replace

from qi_models.layers.decoder import DecoderSizes
from qi_models.layers.siglip import SiglipSizes
from qi_models.ruler import Ruler
from qi_models.weights import RandomTensors, Shapes, is_norm_weight, renamed, under, with_biases

VISION = "paligemma_with_expert.paligemma.model.vision_tower.vision_model"
PROJECTOR = "paligemma_with_expert.paligemma.model.multi_modal_projector.linear"
LANGUAGE = "paligemma_with_expert.paligemma.model.language_model"
EXPERT = "paligemma_with_expert.gemma_expert.model"
EMBEDDING = f"{LANGUAGE}.embed_tokens"
VISION_HEADS, QUERY_HEADS = 16, 8

SPELLINGS = (
    (r"^model\.", ""),
    (r"^action_time_mlp_", "time_mlp_"),
    (r"paligemma\.language_model\.lm_head", "paligemma.lm_head"),
    (r"paligemma\.language_model\.model", "paligemma.model.language_model"),
    (r"paligemma\.(vision_tower|multi_modal_projector)", r"paligemma.model.\1"),
    (r"vision_tower\.(?!vision_model)", "vision_tower.vision_model."),
)
UNREAD = (
    r"paligemma_with_expert\.\w+\.lm_head\.|(normalize_inputs|normalize_targets|unnormalize_outputs)\.buffer_"
)


@dataclass(frozen=True)
class Backbone:
    vision: SiglipSizes
    language: DecoderSizes
    vocabulary: int

    @classmethod
    def measure(cls, ruler: Ruler) -> "Backbone":
        return cls(
            ruler.siglip(VISION, VISION_HEADS), measure_gemma(ruler, LANGUAGE), ruler.size(EMBEDDING, 0)
        )

    @property
    def image_side(self) -> int:
        return math.isqrt(self.vision.patches) * self.vision.patch

    def shapes(self) -> Shapes:
        return (
            under(VISION, self.vision.shapes())
            | under(LANGUAGE, self.language.shapes())
            | with_biases({PROJECTOR: (self.language.width, self.vision.width)})
            | {f"{EMBEDDING}.weight": (self.vocabulary, self.language.width)}
        )


FULL = Backbone(
    SiglipSizes(27, 1152, 4304, VISION_HEADS, patch=14, patches=256),
    DecoderSizes(18, 2048, 16384, QUERY_HEADS, 256),
    vocabulary=257152,
)
TINY = Backbone(
    replace(FULL.vision, depth=2, width=128, hidden=144, patches=16),
    DecoderSizes(2, 64, 128, QUERY_HEADS, 16),
    vocabulary=1024,
)


def measure_gemma(ruler: Ruler, prefix: str) -> DecoderSizes:
    # The expert reads the language model's keys layer by layer, so the two share these sizes.
    depth = max(ruler.count(f"{tower}.layers") for tower in (LANGUAGE, EXPERT))
    head_dim = ruler.size(f"{LANGUAGE}.layers.0.self_attn.k_proj", 0)
    gate = f"{prefix}.layers.0.mlp.gate_proj"
    return DecoderSizes(depth, ruler.size(gate, 1), ruler.size(gate, 0), QUERY_HEADS, head_dim)


def draw_tensors(shapes: Shapes) -> RandomTensors:
    return RandomTensors(shapes, lambda name: VISION in name and is_norm_weight(name))


def canonical_name(key: str) -> str | None:
    """None for what the network never reads: the language heads, and LeRobot 0.3's statistics."""
    for pattern, replacement in SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return None if re.match(UNREAD, key) else key


def canonical_names(keys: list[str]) -> dict[str, str]:
    stored = renamed(canonical_name, keys)
    # The head stands in for an embedding that was tied to it. Where both are stored, they may differ.
    for head in (key for key in keys if re.search(r"paligemma\.(language_model\.)?lm_head\.weight$", key)):
        stored.setdefault(f"{EMBEDDING}.weight", head)
    return stored
