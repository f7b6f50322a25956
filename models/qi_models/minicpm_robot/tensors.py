"""The names and shapes of a MiniCPM-RobotManip checkpoint's tensors, and the sizes that they reveal."""

from dataclasses import dataclass

from qi_kernels.frames import Canvas
from qi_models.errors import LoadError
from qi_models.layers.blocks import DIFFUSERS, Stack
from qi_models.layers.dit import DIT, HEAD, USED_AT_LOAD, dit_shapes
from qi_models.layers.siglip import SIGLIP, SiglipSizes
from qi_models.minicpm_robot.config import SIDE, Config
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, count_parameters, expect, renamed, under, with_biases

VISION, LANGUAGE = "vlm.model.vision_tower", "vlm.model.language_model"
WINDOWS, MERGER = f"{VISION}.vit_merger", "vlm.model.merger.mlp.0"
LEADING = f"{HEAD}.future_tokens"
WINDOW = 4
"""Each of the two merges makes one token of a square of this many."""
HEAD_DIM = 64
"""Of the action network. No file records it."""


@dataclass(frozen=True)
class Sizes:
    config: Config
    vision: SiglipSizes
    dit: Stack
    hidden: int = 1024
    """Of the actions' decoder."""
    leading: int = 32
    """How many learned tokens come before the actions."""
    action_positions: int = 1024
    side: int = SIDE

    @property
    def canvas(self) -> Canvas:
        return Canvas(self.side, self.vision.patch, pad=0.0, quantized=True)

    @property
    def image_tokens(self) -> int:
        return self.canvas.patches // WINDOW**2

    def shapes(self) -> Shapes:
        """With one embodiment's projections."""
        config, text, width = self.config, self.config.vlm_config.text_config, self.vision.width
        windows: Shapes = {
            "layer_norm1": (width,),
            **dict.fromkeys((*SIGLIP.qkv, SIGLIP.out), (width, width)),
            **_merger(WINDOW * width, WINDOW * self.vision.hidden, width),
        }
        merger = _merger(WINDOW * width, WINDOW * width, text.hidden_size)
        widths = (text.hidden_size, self.hidden, config.action_dim + config.state_dim, config.action_dim)
        return (
            under(VISION, self.vision.shapes())
            | with_biases(under(WINDOWS, windows) | under(MERGER, merger))
            | under(LANGUAGE, text.shapes())
            | dit_shapes(self.dit, *widths, self.action_positions)
            | {f"{LEADING}.weight": (self.leading, self.dit.width)}
        )

    def resident_parameters(self) -> int:
        return count_parameters(self.shapes(), *USED_AT_LOAD, "position_embedding")


def canonical_names(keys: list[str]) -> dict[str, str]:
    """The language head never runs, but may be where the embedding that it shares was saved."""
    stored = renamed(lambda key: key, keys)
    if head := stored.pop("vlm.lm_head.weight", None):
        stored.setdefault(f"{LANGUAGE}.embed_tokens.weight", head)
    return stored


def check_sizes(ruler: Ruler, config: Config) -> Sizes:
    backbone, up = config.vlm_config, f"{DIT}.{DIFFUSERS.blocks}.0.{DIFFUSERS.up}"
    heads = ruler.divide("the action network's width", ruler.size(up, 1), HEAD_DIM)
    sizes = Sizes(
        config,
        ruler.siglip(VISION, backbone.vision_config.num_attention_heads),
        Stack(ruler.count(f"{DIT}.{DIFFUSERS.blocks}"), ruler.size(up, 1), ruler.size(up, 0), heads),
        hidden=ruler.size(f"{DIT}.proj_out_2", 0),
        leading=ruler.size(LEADING, 0),
        action_positions=ruler.size(f"{HEAD}.position_embedding", 0),
    )
    expect(ruler.shapes, sizes.shapes(), ruler.source)
    ruler.divide("a frame's side", SIDE, WINDOW * sizes.vision.patch)
    if backbone.insert_layer_id >= sizes.vision.depth:
        raise LoadError(f"{ruler.source}: its image encoder has no layer {backbone.insert_layer_id}")
    if config.action_horizon > sizes.action_positions:
        raise LoadError(f"{ruler.source} has no positions for {config.action_horizon} actions")
    return sizes


def _merger(merged: int, hidden: int, out: int) -> Shapes:
    return {"pre_norm": (merged,), "linear_1": (hidden, merged), "linear_2": (out, hidden)}
