"""LeRobot's GR00T checkpoints. They hold one embodiment, and name a base model for the architecture."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from qi_models import lerobot
from qi_models.errors import LoadError
from qi_models.files import Stored, read_json
from qi_models.groot.checkpoint import Description, read_side_config, with_libero_gripper
from qi_models.groot.config import COSMOS, Architecture, Images, Index, Modalities, Scaling, Statistics
from qi_models.groot.embodiment import Embodiment, Range, Relative, read_groups
from qi_models.interface import MAX_CAMERAS, Camera, Options
from qi_models.lerobot import ABSOLUTE, ACTION, RELATIVE, RENAME, STATE, Pipeline
from qi_models.robot import Count
from qi_models.sources import fetch_checkpoint

PACK, ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
DECODE, UNPACK = "groot_n1_7_action_decode_v1", "groot_action_unpack_unnormalize_v2"
IMAGES = "observation.images."


class Config(lerobot.PolicyConfig):
    n_action_steps: Count
    base_model_path: str
    action_decode_transform: Literal["libero"] | None = None
    num_inference_timesteps: Count | None = None


class Packing(Stored):
    embodiment_tag: str
    embodiment_mapping: dict[str, Index]
    valid_action_horizon: Count
    video_horizon: Annotated[int, Field(ge=1, le=MAX_CAMERAS)] | None = None
    video_modality_keys: list[str] | None = None
    formalize_language: bool = True
    clip_outliers: bool = True
    normalize_min_max: Literal[True] = True


class Encoding(Images):
    model_name: str = COSMOS


class Decoding(Scaling):
    raw_stats: Statistics
    modality_config: Modalities


class Unpacking(Stored):
    clip_normalized_action: bool = False
    normalize_min_max: Literal[True] = True


def describe(folder: Path, options: Options) -> Description:
    path = folder / "config.json"
    before = Pipeline(folder / "policy_preprocessor.json", (RENAME, RELATIVE, PACK, ENCODE))
    after = Pipeline(folder / "policy_postprocessor.json", (DECODE, UNPACK, ABSOLUTE))
    before.require(PACK, ENCODE)
    config = read_json(path, Config)
    packing = before.config(PACK, Packing)
    encoding = before.config(ENCODE, Encoding)
    if options.embodiment not in (None, packing.embodiment_tag):
        raise LoadError(
            f"--embodiment {options.embodiment}: {folder} was trained for {packing.embodiment_tag}"
        )
    architecture = read_side_config(folder, config.base_model_path, "config.json", Architecture)
    if options.base_model:
        architecture = read_json(
            fetch_checkpoint(options.base_model, options.cache_dir) / "config.json", Architecture
        )
    if steps := config.num_inference_timesteps:
        architecture = architecture.model_copy(update={"num_inference_timesteps": steps})

    horizon = min(
        architecture.action_horizon, packing.valid_action_horizon, config.chunk_size, config.n_action_steps
    )
    embodiment = _read_embodiment(before, after, packing, horizon)
    if (listed := config.output_features[ACTION].shape[0]) != (found := embodiment.actions.low.shape[1]):
        raise LoadError(f"{path} has {listed} actions, but the statistics are for {found}")
    if config.action_decode_transform:
        embodiment = with_libero_gripper(embodiment)

    # The order of the features is not GR00T's, so it need not have been kept.
    sizes = lerobot.read_cameras(config.input_features, path, ordered=False)
    cameras = [Camera(lerobot.wire_names(key, before), sizes[key]) for key in _order(sizes, packing)]
    # Where the base model saw earlier frames, LeRobot trains on the present one, repeated.
    moments = packing.video_horizon or 1
    repeats = [
        Camera((f"{c.names[0]}_repeat{n}",), c.size, "unused") for n in range(1, moments) for c in cameras
    ]
    state_names = lerobot.wire_names(STATE, before)
    return Description(
        architecture,
        embodiment,
        cameras + repeats,
        moments,
        state_names,
        encoding,
        packing.formalize_language,
        encoding.model_name,
    )


def _read_embodiment(before: Pipeline, after: Pipeline, packing: Packing, horizon: int) -> Embodiment:
    # LeRobot trains a tag that it does not know as number 0.
    tag, state = packing.embodiment_tag, _read_range(before, PACK, STATE)
    index, step = packing.embodiment_mapping.get(tag, 0), DECODE if DECODE in after.steps else UNPACK
    if step == DECODE:
        decoding = after.config(DECODE, Decoding)
        embodiment = read_groups(tag, index, decoding.modality_config, decoding.raw_stats, decoding, horizon)
        if embodiment.state.low.shape != state.low.shape:
            raise LoadError(f"{before.path} and {after.path} disagree on the size of the state")
    else:
        actions = _read_range(after, UNPACK, ACTION)
        clips = after.config(UNPACK, Unpacking).clip_normalized_action
        embodiment = Embodiment(tag, index, state, actions.rows(horizon, ACTION), clips_actions=clips)
    dims = embodiment.actions.low.shape[1], len(state.low)
    offsets = (
        slice(joint, joint + 1) for joint in lerobot.relative_actions(before, after, *dims, PACK, step)
    )
    relative = (*embodiment.relative, *(Relative(joint, joint) for joint in offsets))
    return replace(embodiment, state=state, relative=relative, clips_state=packing.clip_outliers)


def _read_range(pipeline: Pipeline, step: str, key: str) -> Range:
    return Range(*lerobot.read_statistics(pipeline.statistics(step, key), key, "MIN_MAX"))


def _order(available: Collection[str], packing: Packing) -> list[str]:
    """The base model's cameras that the data had; if it had none of them, all of its own by name."""
    spellings = (
        (key, "image2") if key == "wrist_image" else (key,) for key in packing.video_modality_keys or ()
    )
    matches = ([IMAGES + key for key in keys if IMAGES + key in available] for keys in spellings)
    return [found[0] for found in matches if found] or sorted(available)
