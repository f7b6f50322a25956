"""The names and shapes of a pi checkpoint's tensors, and the sizes that they reveal."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.layers.gemma import GemmaSizes
from qi_models.layers.siglip import SiglipSizes
from qi_models.weights import Shapes, expect, with_biases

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
class Sizes:
    family: str
    vision: SiglipSizes
    language: GemmaSizes
    expert: GemmaSizes
    vocabulary: int
    action_width: int
    state_width: int

    @property
    def image_side(self) -> int:
        return math.isqrt(self.vision.patches) * self.vision.patch

    def shapes(self) -> Shapes:
        width, adaptive = self.expert.width, self.family == "pi05"
        towers = {
            VISION: self.vision.shapes(),
            LANGUAGE: self.language.shapes(),
            EXPERT: self.expert.shapes(adaptive),
        }
        projections: Shapes = {
            PROJECTOR: (self.language.width, self.vision.width),
            "action_in_proj": (width, self.action_width),
            "action_out_proj": (self.action_width, width),
            "time_mlp_in": (width, width if adaptive else 2 * width),
            "time_mlp_out": (width, width),
        }
        if not adaptive:
            projections["state_proj"] = (width, self.state_width)
        return (
            {f"{tower}.{name}": shape for tower, shapes in towers.items() for name, shape in shapes.items()}
            | with_biases(projections)
            | {f"{EMBEDDING}.weight": (self.vocabulary, self.language.width)}
        )

    def resident_parameters(self) -> int:
        dropped = (".dense.", f"{LANGUAGE}.layers.{self.language.depth - 1}.mlp")
        return sum(
            math.prod(shape) for name, shape in self.shapes().items() if not any(d in name for d in dropped)
        )


def canonical_name(key: str) -> str | None:
    """None for what the network never reads: the language heads, and LeRobot 0.3's statistics."""
    for pattern, replacement in SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return None if re.match(UNREAD, key) else key


def canonical_names(keys: list[str]) -> dict[str, str]:
    stored: dict[str, str] = {}
    for key in keys:
        if (name := canonical_name(key)) and stored.setdefault(name, key) != key:
            raise LoadError(f"the checkpoint has one tensor twice, as {stored[name]} and as {key}")
    # The head stands in for an embedding that was tied to it. Where both are stored, they may differ.
    for head in (key for key in keys if re.search(r"paligemma\.(language_model\.)?lm_head\.weight$", key)):
        stored.setdefault(f"{EMBEDDING}.weight", head)
    return stored


def check_sizes(shapes: Shapes, source: Path) -> Sizes:
    sizes = _measure(shapes, source)
    expect(shapes, sizes.shapes(), source)
    vision = sizes.vision
    if vision.width % VISION_HEADS or math.isqrt(vision.patches) ** 2 != vision.patches:
        raise LoadError(
            f"{source}: the image encoder has width {vision.width} and {vision.patches} patches, "
            f"expected a multiple of {VISION_HEADS} and a square"
        )
    return sizes


def _measure(shapes: Shapes, source: Path) -> Sizes:
    def size(name: str, axis: int) -> int:
        if len(shape := shapes.get(f"{name}.weight", ())) <= axis:
            raise LoadError(f"{source}: the tensor {name}.weight is missing or misshapen")
        return shape[axis]

    def depth(prefix: str) -> int:
        found = (re.match(rf"{re.escape(prefix)}\.layers\.(\d{{1,3}})\.", name) for name in shapes)
        return 1 + max((int(match[1]) for match in found if match), default=0)

    # The expert reads the language model's keys layer by layer, so the two share these sizes.
    layers, head_dim = max(depth(LANGUAGE), depth(EXPERT)), size(f"{LANGUAGE}.layers.0.self_attn.k_proj", 0)

    def gemma(prefix: str) -> GemmaSizes:
        gate = f"{prefix}.layers.0.mlp.gate_proj"
        return GemmaSizes(layers, size(gate, 1), size(gate, 0), QUERY_HEADS, head_dim)

    up = f"{VISION}.encoder.layers.0.mlp.fc1"
    patch, patches = (
        size(f"{VISION}.embeddings.patch_embedding", 3),
        size(f"{VISION}.embeddings.position_embedding", 0),
    )
    adaptive = any(".dense." in name for name in shapes)
    return Sizes(
        family="pi05" if adaptive else "pi0",
        vision=SiglipSizes(
            depth(f"{VISION}.encoder"), size(up, 1), size(up, 0), VISION_HEADS, patch, patches
        ),
        language=gemma(LANGUAGE),
        expert=gemma(EXPERT),
        vocabulary=size(EMBEDDING, 0),
        action_width=size("action_in_proj", 1),
        state_width=size("action_in_proj" if adaptive else "state_proj", 1),
    )
