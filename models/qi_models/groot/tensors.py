"""The names and shapes of a GR00T N1.7 checkpoint's tensors, and the sizes that they reveal."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.groot.config import Architecture, Backbone
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.ruler import Ruler
from qi_models.weights import Rows, Shapes, TensorFile, count_parameters, expect, renamed, under, with_biases

VISION, LANGUAGE = "backbone.model.model.visual", "backbone.model.model.language_model"
EMBEDDING = f"{LANGUAGE}.embed_tokens"
HEAD = "action_head"
MIXER, DIT = f"{HEAD}.vl_self_attention", f"{HEAD}.model"
MERGE = 2
"""A square of this many patches a side makes one token."""
TIME_WIDTH = 256


class Names(NamedTuple):
    """Of a block's projections."""

    blocks: str
    qkv: tuple[str, ...]
    out: str
    up: str
    down: str


QWEN = Names("blocks", ("attn.qkv",), "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
DIFFUSERS = Names(
    "transformer_blocks",
    ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attn1.to_out.0",
    "ff.net.0.proj",
    "ff.net.2",
)


class Stack(NamedTuple):
    depth: int
    width: int
    hidden: int
    heads: int

    def shapes(self, names: Names, norms: Shapes) -> Shapes:
        width = self.width
        block = norms | dict.fromkeys(names.qkv, (3 * width // len(names.qkv), width))
        block |= {names.out: (width, width), names.up: (self.hidden, width), names.down: (width, self.hidden)}
        return {
            f"{names.blocks}.{i}.{name}": shape for i in range(self.depth) for name, shape in block.items()
        }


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
        """The image encoder's layers that also feed the language model's first ones."""
        return self.backbone.vision_config.deepstack_visual_indexes

    def shapes(self) -> Shapes:
        """With one embodiment's projections."""
        language, width = self.language.width, self.dit.width
        mixer = self.mixer.shapes(DIFFUSERS, dict.fromkeys(("norm1", "norm3"), (language,)))
        head: Shapes = {
            "vlln": (language,),
            "state_encoder.layer1": (self.hidden, self.state_width),
            "state_encoder.layer2": (width, self.hidden),
            "action_encoder.W1": (width, self.action_width),
            "action_encoder.W2": (width, 2 * width),
            "action_encoder.W3": (width, width),
            "action_decoder.layer1": (self.hidden, self.hidden),
            "action_decoder.layer2": (self.action_width, self.hidden),
        }
        return (
            with_biases(under(VISION, self._vision()) | under(MIXER, mixer) | under(DIT, self._dit()))
            | with_biases(under(HEAD, head))
            | under(LANGUAGE, self.language.shapes())
            | {f"{EMBEDDING}.weight": (self.vocabulary, language)}
            | {f"{VISION}.pos_embed.weight": (self.position_side**2, self.vision.width)}
            | {f"{HEAD}.position_embedding.weight": (self.action_positions, width)}
        )

    def resident_parameters(self) -> int:
        return count_parameters(self.shapes(), ".norm1.linear.", ".timestep_encoder.", ".proj_out_1.")

    def _vision(self) -> Shapes:
        width, merged = self.vision.width, MERGE**2 * self.vision.width
        shapes = self.vision.shapes(QWEN, dict.fromkeys(("norm1", "norm2"), (width,)))
        mergers = {"merger": width} | {f"deepstack_merger_list.{i}": merged for i in range(len(self.taps))}
        for name, normed in mergers.items():
            parts = {
                "norm": (normed,),
                "linear_fc1": (merged, merged),
                "linear_fc2": (self.language.width, merged),
            }
            shapes |= under(name, parts)
        return shapes | {"patch_embed.proj": (width, 3, 2, self.patch, self.patch)}

    def _dit(self) -> Shapes:
        width, crossing = self.dit.width, range(0, self.dit.depth, 2)
        keys = (f"{DIFFUSERS.blocks}.{index}.{name}" for index in crossing for name in DIFFUSERS.qkv[1:])
        return self.dit.shapes(DIFFUSERS, {"norm1.linear": (2 * width, width)}) | {
            **dict.fromkeys(keys, (width, self.language.width)),
            "timestep_encoder.timestep_embedder.linear_1": (width, TIME_WIDTH),
            "timestep_encoder.timestep_embedder.linear_2": (width, width),
            "proj_out_1": (2 * width, width),
            "proj_out_2": (self.hidden, width),
        }


def canonical_names(keys: list[str]) -> dict[str, str]:
    """The language head never runs, but LeRobot saves the embedding under its name."""
    stored = renamed(lambda key: key.removeprefix("_groot_model."), keys)
    if head := stored.pop("backbone.model.lm_head.weight", None):
        stored.setdefault(f"{EMBEDDING}.weight", head)
    return stored


class OneEmbodiment:
    """A checkpoint stacks some projections for all embodiments, transposed. Here each is a plain one."""

    def __init__(self, file: TensorFile, index: int) -> None:
        self._file, self._index, self.files = file, index, file.files
        self._stacked: dict[str, str] = {}
        self.shapes: Shapes = {}
        for name, shape in file.shapes.items():
            if not (match := re.fullmatch(r"(.*)\.([Wb])", name)):
                self.shapes[name] = shape
                continue
            if not shape or index >= shape[0]:
                raise LoadError(
                    f"{file.path}: {name} of shape {list(shape)} has no embodiment number {index}"
                )
            plain = f"{match[1]}.{'weight' if match[2] == 'W' else 'bias'}"
            self._stacked[plain], self.shapes[plain] = name, shape[:0:-1]

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        if name not in self._stacked:
            return self._file.read(name, device, dtype, rows)
        return self._file.read(self._stacked[name], device, dtype, [self._index])[0].t().contiguous()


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
