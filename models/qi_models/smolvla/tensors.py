"""The names and shapes of a SmolVLA checkpoint's tensors, and the sizes that they reveal."""

import re
from dataclasses import dataclass

from qi_models.errors import LoadError
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.layers.siglip import SiglipSizes
from qi_models.processor import Capacity
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, count_parameters, expect, under, with_biases

VISION = "vlm_with_expert.vlm.model.vision_model"
CONNECTOR = "vlm_with_expert.vlm.model.connector.modality_projection.proj"
LANGUAGE = "vlm_with_expert.vlm.model.text_model"
EXPERT = "vlm_with_expert.lm_expert"
EMBEDDING = f"{LANGUAGE}.embed_tokens"


@dataclass(frozen=True)
class Sizes:
    vision: SiglipSizes
    shuffle: int
    """A square of this many patches a side makes one token."""
    language: DecoderSizes
    expert: DecoderSizes
    crossing: tuple[int, ...]
    """The expert's layers that see only the prefix."""
    vocabulary: int
    action_width: int = 32
    state_width: int = 32

    @property
    def capacity(self) -> Capacity:
        image_tokens = self.vision.patches // self.shuffle**2
        return Capacity(self.vocabulary, image_tokens, self.action_width, self.state_width, reads_state=True)

    def shapes(self) -> Shapes:
        width, keys = self.expert.width, self.language.key_heads * self.language.head_dim
        rereading = (f"layers.{i}.self_attn.{part}_proj.weight" for i in self.crossing for part in "kv")
        projections: Shapes = {
            "state_proj": (self.language.width, self.state_width),
            "action_in_proj": (width, self.action_width),
            "action_out_proj": (self.action_width, width),
            "action_time_mlp_in": (width, 2 * width),
            "action_time_mlp_out": (width, width),
        }
        return (
            under(VISION, self.vision.shapes())
            | {f"{CONNECTOR}.weight": (self.language.width, self.vision.width * self.shuffle**2)}
            | {f"{EMBEDDING}.weight": (self.vocabulary, self.language.width)}
            | under(LANGUAGE, self.language.shapes())
            | under(EXPERT, self.expert.shapes() | dict.fromkeys(rereading, (keys, keys)))
            | with_biases(projections)
        )

    def resident_parameters(self) -> int:
        return count_parameters(self.shapes(), f"{LANGUAGE}.layers.{self.language.depth - 1}.mlp")


def canonical_name(key: str) -> str | None:
    """None for the language head, which never runs."""
    return None if ".lm_head." in key else re.sub(r"^model\.(_orig_mod\.)?", "", key)


def check_sizes(ruler: Ruler, vision_heads: int, head_dim: int, style: Style, self_attends: int) -> Sizes:
    """Every `self_attends`-th layer of the expert also sees the actions; at 0, none does."""
    vision, language = ruler.siglip(VISION, vision_heads), ruler.decoder(LANGUAGE, head_dim, style)
    expert = ruler.decoder(EXPERT, head_dim, style)
    if (expert.depth, expert.key_heads) != (language.depth, language.key_heads):
        raise LoadError(
            f"{ruler.source}: the action network has {expert.depth} layers of {expert.key_heads} key heads, "
            f"expected the language model's {language.depth} of {language.key_heads}"
        )
    merged = ruler.divide("the connector's depth", ruler.size(CONNECTOR, 1), vision.width)
    sizes = Sizes(
        vision,
        ruler.side("the number of patches in a token", merged),
        language,
        expert,
        tuple(index for index in range(expert.depth) if not self_attends or index % self_attends),
        ruler.size(EMBEDDING, 0),
        ruler.size("action_in_proj", 1),
        ruler.size("state_proj", 1),
    )
    ruler.divide("the number of patches", vision.patches, merged)
    expect(ruler.shapes, sizes.shapes(), ruler.source)
    return sizes
