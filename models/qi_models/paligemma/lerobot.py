"""What the pi models share in LeRobot's checkpoints, from its release 0.4 on."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from qi_kernels.frames import Canvas
from qi_models import lerobot
from qi_models.errors import LoadError
from qi_models.interface import MAX_CAMERAS, Options
from qi_models.lerobot import EMPTY_CAMERA, TOKENIZE, Feature, Tokenizing
from qi_models.paligemma import prompt
from qi_models.paligemma.tensors import Backbone
from qi_models.processor import Capacity, FlowProcessor, PromptFormat
from qi_models.tokenizer import locate_tokenizer, read_tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")


class Config(lerobot.PolicyConfig):
    image_resolution: tuple[int, int]
    empty_cameras: Annotated[int, Field(ge=0, le=MAX_CAMERAS)] = 0
    use_relative_actions: bool | None = None
    """First written by 0.5.1, which makes it the sign of a recent checkpoint."""
    use_visual_memory: Literal[False] = False
    use_proprioceptive_memory: Literal[False] = False

    @model_validator(mode="after")
    def _add_empty_cameras(self) -> "Config":
        empty = Feature.model_construct(type="VISUAL", shape=[3, *self.image_resolution])
        self.input_features |= {f"{EMPTY_CAMERA}{index}": empty for index in range(self.empty_cameras)}
        return self


def read_processor(
    folder: Path,
    config: Config,
    backbone: Backbone,
    capacity: Capacity,
    options: Options,
    prompt_format: PromptFormat,
    *own_steps: str,
) -> FlowProcessor:
    """The first of `own_steps` writes the prompt."""
    path = folder / "config.json"
    check_resolution(path, config.image_resolution, backbone)
    if config.use_relative_actions is None and not options.lerobot_version:
        raise LoadError(
            f"{path} was written by LeRobot 0.4.x or 0.5.0. They pad images and write the state "
            "differently, and the files do not tell which trained this model: "
            "pass --lerobot-version 0.4 or 0.5"
        )
    signature, state, actions, relative, before = lerobot.read_processing(
        folder, config, options, capacity.action_width, *own_steps
    )
    if not capacity.reads_state:
        before.require(lerobot.NORMALIZE, own_steps[0])
        if options.lerobot_version == "0.4":
            prompt_format = prompt.with_padded_state(prompt_format, config.max_state_dim)
    tokenizing, pad = before.config(TOKENIZE, Tokenizing), -3.0 if options.lerobot_version == "0.4" else -1.0
    name = tokenizing.tokenizer_name or prompt.PALIGEMMA
    return FlowProcessor(
        capacity,
        signature,
        Canvas(backbone.image_side, backbone.vision.patch, pad, quantized=False),
        read_tokenizer(locate_tokenizer(options.tokenizer, folder, name, TOKENIZER_FILES)),
        prompt_format,
        tokenizing.max_length,
        state,
        actions,
        relative,
    )


def check_resolution(path: Path, resolution: tuple[int, int], backbone: Backbone) -> None:
    if resolution != (side := backbone.image_side, side):
        raise LoadError(f"{path} has image_resolution {resolution}, but the tensors are for {side}")
