"""LeRobot's FastWAM checkpoints."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from qi_models import lerobot
from qi_models.errors import LoadError
from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.parts import UMT5, WAN, Parts, find_parts
from qi_models.fastwam.processor import TEMPLATE, FastWamProcessor
from qi_models.fastwam.tensors import Sizes, canonical_names, check_sizes
from qi_models.fastwam.video import VideoPlan, draw_noise
from qi_models.files import Stored, UsualEpsilon, read_json
from qi_models.interface import Camera, Options, Signature
from qi_models.lerobot import ACTION, STATE, Feature, Pipeline
from qi_models.robot import Count, Tile, read_robot
from qi_models.sampler import Euler
from qi_models.weights import TensorFile, Tensors

TOGGLE, IMAGES = "fastwam_action_toggle_processor", "observation.images."
Shift = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Dit(Stored):
    attn_head_dim: Annotated[Count, Field(multiple_of=2)]
    eps: UsualEpsilon


class VideoDit(Dit):
    video_attention_mask_mode: Literal["first_frame_causal"]
    seperated_timestep: Literal[True]
    action_conditioned: Literal[False] = False


class Scheduler(Stored):
    infer_shift: Shift
    num_train_timesteps: Literal[1000]


class Config(Stored):
    input_features: dict[str, Feature]
    video_dit_config: VideoDit
    action_dit_config: Dit
    video_scheduler: Scheduler
    action_scheduler: Scheduler
    num_video_frames: Annotated[Count, Field(ge=5)]
    action_video_freq_ratio: Count
    action_horizon: Count
    image_size: tuple[Count, Count]
    num_inference_steps: Count
    tokenizer_max_len: Count
    inference_seed: Annotated[int, Field(ge=0, lt=2**63)] | None = 42
    sigma_shift: Shift | None = None
    prompt_template: Annotated[str, Field(pattern=r"^[^{}]*\{task\}[^{}]*$")] = TEMPLATE
    tokenizer_model_id: str = UMT5
    text_encoder_model_id: str = WAN
    use_peft: Literal[False] = False


class Toggling(Stored):
    toggle_dimensions: tuple[int, ...] = ()


def read(folder: Path, options: Options) -> tuple[Tensors, Sizes, Parts, FastWamProcessor]:
    path = folder / "config.json"
    config = read_json(path, Config)
    if options.variant not in (None, "base"):
        raise LoadError(f"--variant {options.variant}: LeRobot trains only the base variant")
    tensors = TensorFile(folder / "model.safetensors", canonical_names)
    sizes = check_sizes(tensors.shapes, tensors.path, config.video_dit_config.attn_head_dim)
    tensors.require_floats()

    before = Pipeline(folder / "policy_preprocessor.json", (lerobot.RENAME, lerobot.NORMALIZE))
    after = Pipeline(folder / "policy_postprocessor.json", (lerobot.UNNORMALIZE, TOGGLE))
    state = before.normalizer(lerobot.NORMALIZE, STATE, "STATE", sizes.state_dim, options.statistics)
    actions = after.normalizer(lerobot.UNNORMALIZE, ACTION, "ACTION", sizes.action_dim, options.statistics)
    keys, mosaic = _lay_out(config, path)
    shape = (config.action_horizon, sizes.action_dim)
    signature = Signature(
        tuple(Camera(lerobot.wire_names(key, before), mosaic.tiles[0][2:]) for key in keys),
        lerobot.wire_names(STATE, before),
        sizes.state_dim,
        sizes.action_dim,
        shape,
        read_robot(options.preset) if options.preset else None,
        fixed_noise=None
        if config.inference_seed is None
        else draw_noise(shape, config.inference_seed).numpy(),
        switches=_toggles(after, sizes.action_dim),
    )
    sampler = Euler(
        config.num_inference_steps, shape, shift=config.sigma_shift or config.action_scheduler.infer_shift
    )
    video = VideoPlan(
        1 + (config.num_video_frames - 1) // config.action_video_freq_ratio,
        config.sigma_shift or config.video_scheduler.infer_shift,
        config.inference_seed or 0,
    )
    if video.frames % 4 != 1 or video.frames == 1:
        raise LoadError(f"{path}: num_video_frames makes {video.frames} frames, expected 5, 9, 13 and so on")
    parts = find_parts(
        folder, options, sizes.video.text_width, config.text_encoder_model_id, config.tokenizer_model_id
    )
    processor = FastWamProcessor(
        signature,
        mosaic,
        sampler,
        video,
        parts.tokenize,
        parts.encoder,
        state,
        actions,
        template=config.prompt_template,
        max_tokens=config.tokenizer_max_len,
    )
    return tensors, sizes, parts, processor


def _lay_out(config: Config, path: Path) -> tuple[list[str], Mosaic]:
    """Side by side, in the order of their keys."""
    keys = sorted(key for key in config.input_features if key.startswith(IMAGES))
    height, width = config.image_size
    if not keys or width % len(keys):
        raise LoadError(f"{path}: {len(keys)} cameras cannot share the width of image_size, {width}")
    width //= len(keys)
    return keys, Mosaic(tuple(Tile(0, n * width, height, width) for n in range(len(keys))), quantized=False)


def _toggles(after: Pipeline, count: int) -> tuple[int, ...]:
    listed = after.config(TOGGLE, Toggling).toggle_dimensions
    if listed:
        after.require(lerobot.UNNORMALIZE, TOGGLE)
    toggles = {index % count for index in listed if -count <= index < count}
    if len(toggles) != len(listed):
        raise LoadError(
            f"{after.path}: toggle_dimensions {list(listed)} repeat or exceed the {count} actions"
        )
    return tuple(sorted(toggles))
