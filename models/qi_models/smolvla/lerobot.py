"""LeRobot's SmolVLA checkpoints, from its release 0.4 on."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from qi_kernels.frames import Canvas
from qi_models import lerobot, peft
from qi_models.errors import LoadError
from qi_models.files import Stored, UsualEpsilon, read_json
from qi_models.interface import Floats, Options
from qi_models.layers.decoder import Style
from qi_models.lerobot import TOKENIZE, Period, Tokenizing
from qi_models.processor import FlowProcessor
from qi_models.robot import Count
from qi_models.ruler import Ruler
from qi_models.smolvla.tensors import Sizes, canonical_name, check_sizes
from qi_models.sources import fetch_hub_file, find_side_file
from qi_models.tokenizer import Tokenizer, locate_tokenizer, read_tokenizer
from qi_models.weights import Tensors

STOCK_NAME = "SmolVLM2-500M-Video-Instruct"
NEW_LINE = "smolvla_new_line_processor"


class Config(lerobot.PolicyConfig):
    num_steps: Count
    resize_imgs_with_padding: tuple[int, int]
    vlm_model_name: str
    attention_mode: Literal["cross_attn", "self_attn"]
    self_attn_every_n_layers: int
    min_period: Period
    max_period: Period
    add_image_special_tokens: Literal[False] = False
    adapt_to_pi_aloha: Literal[False] = False


class Vision(Stored):
    num_attention_heads: Count = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: UsualEpsilon = 1e-6


class Text(Stored):
    head_dim: Count
    rms_norm_eps: Annotated[float, Field(gt=0, lt=1)] = 1e-6
    hidden_act: Literal["silu"] = "silu"


class Backbone(Stored):
    """What the tensors do not show. The defaults are those of transformers."""

    vision_config: Vision
    text_config: Text


STOCK = Backbone(
    vision_config=Vision(num_attention_heads=12), text_config=Text(head_dim=64, rms_norm_eps=1e-5)
)


def write_prompt(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return tokenizer.encode(task.removesuffix("\n") + "\n")


def read(folder: Path, options: Options) -> tuple[Tensors, Sizes, FlowProcessor]:
    path = folder / "config.json"
    config = read_json(path, Config)
    if not (folder / "policy_preprocessor.json").exists():
        raise LoadError(
            f"{folder} has no policy_preprocessor.json. If it is from LeRobot 0.3, convert it with "
            "python -m lerobot.processor.migrate_policy_normalization"
        )
    tensors, source = peft.open_weights(folder, options, canonical_name)
    backbone = _read_backbone(folder, config.vlm_model_name)
    sizes = check_sizes(
        Ruler(tensors.shapes, source),
        backbone.vision_config.num_attention_heads,
        backbone.text_config.head_dim,
        Style("silu", backbone.text_config.rms_norm_eps),
        max(0, config.self_attn_every_n_layers) if config.attention_mode == "cross_attn" else 1,
    )
    across = math.isqrt(sizes.vision.patches)
    side = across * sizes.vision.patch
    # At other sizes, SmolVLM's rounding gives some patches their neighbours' positions.
    if config.resize_imgs_with_padding != (side, side) or across.bit_count() != 1:
        raise LoadError(
            f"{path} has resize_imgs_with_padding {config.resize_imgs_with_padding}, and the tensors are for "
            f"{side}, in {across} patches; they must agree, and the patches be a power of two"
        )

    signature, state, actions, relative, before = lerobot.read_processing(
        folder, config, options, sizes.action_width, NEW_LINE, TOKENIZE
    )
    tokenizing = before.config(TOKENIZE, Tokenizing)
    name = tokenizing.tokenizer_name or config.vlm_model_name
    processor = FlowProcessor(
        sizes.capacity,
        signature,
        Canvas(side, sizes.vision.patch, pad=-1.0, quantized=False),
        read_tokenizer(
            locate_tokenizer(options.tokenizer, folder, name, ("tokenizer.json",)), needs_bos=False
        ),
        write_prompt,
        tokenizing.max_length,
        state,
        actions,
        relative,
        steps=config.num_steps,
        periods=(config.min_period, config.max_period),
        centered=False,
    )
    return tensors, sizes, processor


def _read_backbone(folder: Path, name: str) -> Backbone:
    path = find_side_file(folder, name, "config.json")
    if not path and STOCK_NAME in name:
        return STOCK
    return read_json(path or fetch_hub_file(name, "config.json"), Backbone)
