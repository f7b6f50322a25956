"""The names and shapes of a GR00T N1.7 checkpoint's tensors, and the sizes that they reveal."""

from dataclasses import dataclass

from qi_models.errors import LoadError
from qi_models.groot.config import Architecture, Backbone
from qi_models.layers.blocks import DIFFUSERS, Names, Stack
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.layers.dit import DIT, HEAD, USED_AT_LOAD, dit_shapes
from qi_models.layers.qwen_vision import QWEN, TowerSizes
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, count_parameters, expect, renamed, under, with_biases

VISION, LANGUAGE = "backbone.model.model.visual", "backbone.model.model.language_model"
EMBEDDING = f"{LANGUAGE}.embed_tokens"
MIXER = f"{HEAD}.vl_self_attention"


@dataclass(frozen=True)
class Sizes:
    vision: Stack
    language: DecoderSizes
    mixer: Stack
    dit: Stack
    architecture: Architecture
    backbone: Backbone
    patch: int = 16
    position_side: int = 48
    vocabulary: int = 151936
    action_positions: int = 1024
    hidden: int = 1024
    """Of the state's encoder and the actions' decoder."""
    state_width: int = 132
    action_width: int = 132

    @property
    def taps(self) -> tuple[int, ...]:
        return self.backbone.vision_config.deepstack_visual_indexes

    @property
    def tower(self) -> TowerSizes:
        return TowerSizes(self.vision, self.language.width, self.patch, self.position_side, self.taps)

    def shapes(self) -> Shapes:
        """With one embodiment's projections."""
        language, width, actions = self.language.width, self.dit.width, self.action_width
        mixer = self.mixer.shapes(DIFFUSERS, dict.fromkeys(("norm1", "norm3"), (language,)))
        head: Shapes = {
            "vlln": (language,),
            "state_encoder.layer1": (self.hidden, self.state_width),
            "state_encoder.layer2": (width, self.hidden),
        }
        return (
            under(VISION, self.tower.shapes())
            | with_biases(under(MIXER, mixer) | under(HEAD, head))
            | dit_shapes(self.dit, language, self.hidden, actions, actions, self.action_positions)
            | under(LANGUAGE, self.language.shapes())
            | {f"{EMBEDDING}.weight": (self.vocabulary, language)}
        )

    def resident_parameters(self) -> int:
        return count_parameters(self.shapes(), *USED_AT_LOAD)


def canonical_names(keys: list[str]) -> dict[str, str]:
    """The language head never runs, but LeRobot saves the embedding under its name."""
    stored = renamed(lambda key: key.removeprefix("_groot_model."), keys)
    if head := stored.pop("backbone.model.lm_head.weight", None):
        stored.setdefault(f"{EMBEDDING}.weight", head)
    return stored


def check_sizes(ruler: Ruler, architecture: Architecture, backbone: Backbone) -> Sizes:
    def stack(prefix: str, names: Names, heads: int) -> Stack:
        up = f"{prefix}.{names.blocks}.0.{names.up}"
        ruler.divide(f"the width of {prefix}", ruler.size(up, 1), heads)
        return Stack(ruler.count(f"{prefix}.{names.blocks}"), ruler.size(up, 1), ruler.size(up, 0), heads)

    style = Style("silu", backbone.text_config.rms_norm_eps, norms_heads=True)
    language = ruler.decoder(LANGUAGE, ruler.size(f"{LANGUAGE}.layers.0.self_attn.q_norm", 0), style)
    mixer = Stack(0, language.width, 0, 1)
    if ruler.count(f"{MIXER}.{DIFFUSERS.blocks}"):
        mixer = stack(MIXER, DIFFUSERS, architecture.vl_self_attention_cfg.num_attention_heads)
    sizes = Sizes(
        stack(VISION, QWEN, backbone.vision_config.num_heads),
        language,
        mixer,
        stack(DIT, DIFFUSERS, architecture.diffusion_model_cfg.num_attention_heads),
        architecture,
        backbone,
        patch=ruler.size(f"{VISION}.patch_embed.proj", 4),
        position_side=ruler.side("the number of image positions", ruler.size(f"{VISION}.pos_embed", 0)),
        vocabulary=ruler.size(EMBEDDING, 0),
        action_positions=ruler.size(f"{HEAD}.position_embedding", 0),
        hidden=ruler.size(f"{HEAD}.state_encoder.layer1", 0),
        state_width=ruler.size(f"{HEAD}.state_encoder.layer1", 1),
        action_width=ruler.size(f"{HEAD}.action_encoder.W1", 1),
    )
    expect(ruler.shapes, sizes.shapes(), ruler.source)
    if sizes.taps != tuple(index for index in range(sizes.vision.depth) if index in sizes.taps):
        raise LoadError(
            f"{ruler.source}: its image encoder does not have the layers {list(sizes.taps)} in turn"
        )
    if architecture.action_horizon > sizes.action_positions:
        raise LoadError(f"{ruler.source} has no positions for {architecture.action_horizon} actions")
    return sizes
