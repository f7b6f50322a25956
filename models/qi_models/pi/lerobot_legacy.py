"""LeRobot's pi0 up to its release 0.3.3: no processor files, and the statistics among the weights."""

from pathlib import Path
from typing import Literal

import numpy as np

from qi_kernels.frames import Canvas
from qi_models import lerobot
from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Camera, Options, Signature
from qi_models.joints import Joints, LegacyAlohaJoints
from qi_models.lerobot import ACTION, EMPTY_CAMERA, STATE, Feature, Kind, Modes
from qi_models.normalize import Normalizer
from qi_models.paligemma import prompt
from qi_models.paligemma.lerobot import TOKENIZER_FILES, check_resolution
from qi_models.pi.lerobot import check_family
from qi_models.pi.tensors import Sizes
from qi_models.processor import FlowProcessor
from qi_models.robot import Count, read_robot
from qi_models.tokenizer import locate_tokenizer, read_tokenizer
from qi_models.weights import TensorFile

EPSILON = 1e-8


class Config(lerobot.PolicyConfig):
    type: Literal["pi0"]
    normalization_mapping: Modes
    n_action_steps: Count
    """The length of the chunk that this generation draws, whatever its `chunk_size`."""
    num_steps: Count
    resize_imgs_with_padding: tuple[int, int]
    tokenizer_max_length: Count
    adapt_to_pi_aloha: bool
    use_delta_joint_actions_aloha: Literal[False] = False


def read_processor(folder: Path, sizes: Sizes, options: Options) -> FlowProcessor:
    path = folder / "config.json"
    config, weights = read_json(path, Config), TensorFile(folder / "model.safetensors")
    check_family(path, config.type, sizes)
    check_resolution(path, config.resize_imgs_with_padding, sizes.backbone)
    if options.lerobot_version or options.statistics:
        raise LoadError(f"{path} is LeRobot 0.3's, which takes neither --lerobot-version nor --statistics")
    if STATE not in config.input_features:
        raise LoadError(
            f"{path} has no {STATE!r} among its input_features; a base model needs fine-tuning first"
        )

    def normalizer(key: str, kind: Kind, feature: Feature) -> Normalizer:
        mode = lerobot.find_mode(config.normalization_mapping, kind, path)
        if mode == "IDENTITY":
            return Normalizer.identity(feature.shape[0], np.float32)
        found = lerobot.read_normalizer(weights, key, mode, EPSILON)
        if len(found.origin) != feature.shape[0]:
            raise LoadError(f"{path} has {feature.shape[0]} values where {key} has {len(found.origin)}")
        return found

    state = normalizer("normalize_inputs.buffer_observation_state", "STATE", config.input_features[STATE])
    actions = normalizer("unnormalize_outputs.buffer_action", "ACTION", config.output_features[ACTION])
    dims = len(state.origin), len(actions.origin)
    if config.adapt_to_pi_aloha and dims != (14, 14):
        raise LoadError(f"{path}: adapt_to_pi_aloha needs 14 state values and actions")
    cameras = tuple(
        Camera((key,), size, "unused" if key.startswith(EMPTY_CAMERA) else "required")
        for key, size in lerobot.read_cameras(config.input_features, path).items()
    )
    robot = read_robot(options.preset) if options.preset else None
    return FlowProcessor(
        sizes.capacity,
        Signature(cameras, (STATE,), *dims, (config.n_action_steps, sizes.action_width), robot),
        Canvas(sizes.backbone.image_side, sizes.backbone.vision.patch, pad=-1.0, quantized=False),
        read_tokenizer(locate_tokenizer(options.tokenizer, folder, prompt.PALIGEMMA, TOKENIZER_FILES)),
        prompt.lerobot_task,
        config.tokenizer_max_length,
        state,
        actions,
        joints=LegacyAlohaJoints() if config.adapt_to_pi_aloha else Joints(),
        steps=config.num_steps,
        centered=False,
    )
