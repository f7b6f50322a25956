"""LeRobot's pi0 and pi0.5 checkpoints, from its release 0.4 on."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from qi_kernels.frames import Canvas
from qi_models import lerobot
from qi_models.errors import LoadError
from qi_models.files import Stored, read_json
from qi_models.interface import MAX_CAMERAS, Camera, Options, Signature
from qi_models.lerobot import ACTION, STATE, Feature, Pipeline
from qi_models.pi import prompt
from qi_models.pi.processor import PiProcessor
from qi_models.pi.tensors import Sizes
from qi_models.robot import Count, read_robot
from qi_models.tokenizer import locate_tokenizer, read_tokenizer

TOKENIZE = "tokenizer_processor"
PROMPT_STEPS = {"pi05": "pi05_prepare_state_tokenizer_processor_step", "pi0": "pi0_new_line_processor"}
EMPTY_CAMERA = "observation.images.empty_camera_"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
Period = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Config(Stored):
    type: str
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    chunk_size: Count
    num_inference_steps: Count
    image_resolution: tuple[int, int]
    max_state_dim: Count = 32
    min_period: Period = 0.004
    max_period: Period = 4.0
    empty_cameras: Annotated[int, Field(ge=0, le=MAX_CAMERAS)] = 0
    use_relative_actions: bool | None = None
    """First written by 0.5.1, which makes it the sign of a recent checkpoint."""
    rtc_training_max_delay: Annotated[int, Field(ge=0)] = 0
    use_peft: bool = False
    action_feature_names: tuple[str, ...] | None = None
    use_visual_memory: Literal[False] = False
    use_proprioceptive_memory: Literal[False] = False


class Tokenizing(Stored):
    max_length: Count
    tokenizer_name: str = prompt.PALIGEMMA


def read_processor(folder: Path, sizes: Sizes, options: Options) -> PiProcessor:
    path = folder / "config.json"
    config, side = read_json(path, Config), sizes.image_side
    check_fit(path, config.type, config.image_resolution, config.output_features, sizes)
    if config.rtc_training_max_delay >= (config.chunk_size if config.type == "pi05" else 1):
        raise LoadError(f"{path}: rtc_training_max_delay is for pi05 alone, and must be below chunk_size")
    if config.use_relative_actions is None and not options.lerobot_version:
        raise LoadError(
            f"{path} was written by LeRobot 0.4.x or 0.5.0. They pad images and write the state "
            "differently, and the files do not tell which trained this model: "
            "pass --lerobot-version 0.4 or 0.5"
        )
    is_04 = options.lerobot_version == "0.4"

    prompt_step = PROMPT_STEPS[sizes.family]
    known = (lerobot.RENAME, lerobot.RELATIVE, lerobot.NORMALIZE, prompt_step, TOKENIZE)
    before = Pipeline(folder / "policy_preprocessor.json", known)
    after = Pipeline(folder / "policy_postprocessor.json", (lerobot.UNNORMALIZE, lerobot.ABSOLUTE))
    before.require(prompt_step, TOKENIZE)
    prompt_format: prompt.PromptFormat = prompt.lerobot_task
    if sizes.family == "pi05":
        before.require(lerobot.NORMALIZE, prompt_step)
        prompt_format = prompt.with_padded_state(config.max_state_dim) if is_04 else prompt.with_state

    listed_state = (
        config.input_features[STATE].shape[0] if STATE in config.input_features else config.max_state_dim
    )
    action_dim = config.output_features[ACTION].shape[0]
    state = before.normalizer(lerobot.NORMALIZE, STATE, "STATE", listed_state, options.statistics)
    actions = after.normalizer(lerobot.UNNORMALIZE, ACTION, "ACTION", action_dim, options.statistics)
    state_dim = len(state.origin)
    if len(actions.origin) != action_dim:
        raise LoadError(f"{path} has {action_dim} actions, but the statistics are for {len(actions.origin)}")

    tokenizing = before.config(TOKENIZE, Tokenizing)
    names = config.action_feature_names or ()
    signature = Signature(
        _cameras(config, before, path),
        lerobot.wire_names(STATE, before),
        state_dim,
        action_dim,
        (config.chunk_size, sizes.action_width),
        read_robot(options.preset) if options.preset else None,
        action_names=names if len(names) == action_dim else (),
    )
    return PiProcessor(
        sizes,
        signature,
        Canvas(side, sizes.vision.patch, pad=-3.0 if is_04 else -1.0, quantized=False),
        read_tokenizer(
            locate_tokenizer(options.tokenizer, folder, tokenizing.tokenizer_name, TOKENIZER_FILES)
        ),
        prompt_format,
        tokenizing.max_length,
        state,
        actions,
        lerobot.relative_actions(before, after, action_dim, state_dim),
        steps=config.num_inference_steps,
        periods=(config.min_period, config.max_period),
        trained_delay=config.rtc_training_max_delay,
    )


def check_fit(
    path: Path, family: str, resolution: tuple[int, int], outputs: dict[str, Feature], sizes: Sizes
) -> None:
    if family != sizes.family:
        raise LoadError(f"{path} says {family}, but the tensors are those of {sizes.family}")
    if resolution != (sizes.image_side, sizes.image_side):
        raise LoadError(
            f"{path} has image_resolution {resolution}, but the tensors are for {sizes.image_side}"
        )
    if ACTION not in outputs:
        raise LoadError(f"{path} has no {ACTION!r} among its output_features")


def _cameras(config: Config, before: Pipeline, path: Path) -> tuple[Camera, ...]:
    sizes = lerobot.read_cameras(config.input_features, path)
    sizes |= {f"{EMPTY_CAMERA}{index}": config.image_resolution for index in range(config.empty_cameras)}
    cameras = []
    for key, size in sizes.items():
        names = lerobot.wire_names(key, before)
        unused = key.startswith(EMPTY_CAMERA) and names == (key,)
        cameras.append(Camera(names, size, "unused" if unused else "required"))
    return tuple(cameras)
