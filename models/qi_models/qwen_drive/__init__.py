"""Qwen-Drive 1.0, which plans a car's trajectory."""

from dataclasses import replace
from pathlib import Path

import torch

from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Camera, Model, Options, Signature
from qi_models.qwen_drive import random
from qi_models.qwen_drive.chat import VIEWS, Chat
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.ego import ACTION_NAMES, COMMANDS, STATE_NAMES
from qi_models.qwen_drive.images import Group, fit_grid
from qi_models.qwen_drive.network import DriveNetwork
from qi_models.qwen_drive.processor import FRAMES, DriveProcessor
from qi_models.qwen_drive.reasoning import ReasoningNetwork
from qi_models.qwen_drive.tensors import PLANNER, open_tensors
from qi_models.robot import Robot, read_robot
from qi_models.tokenizer import check_size, locate_tokenizer, read_tokenizer
from qi_models.weights import RandomTensors, Tensors, builder, count_parameters

FAMILY, HUB_ID, TOKENIZER = "qwen_drive", "Qwen/Qwen-Drive-1.0-4B", "tokenizer.json"
USUAL_FRAME = (1080, 1920)


def open_checkpoint(folder: Path, options: Options) -> Model:
    _check_options(options)
    config = read_json(folder / "config.json", Config)
    tensors = open_tensors(folder, "planner-rl" if options.planner == "rl" else "planner-sft", config)
    return _model(config, tensors, _read_chat(folder, config, options), options, "Qwen")


def open_random(family: str, tiny: bool, options: Options) -> Model:
    """It takes any prompt and frames of any proportions, and reasons for a fixed number of tokens."""
    _check_options(options)
    return _model(*random.read(tiny, _reasons(options)), options, "random weights")


def _check_options(options: Options) -> None:
    options.refuse_others(FAMILY, "steps", "planner")
    if options.optional_cameras:
        raise LoadError("--optional-camera: Qwen-Drive needs all of its twelve frames")
    if options.base_model:
        raise LoadError(f"--base-model is not for {FAMILY}")


def _reasons(options: Options) -> bool:
    return options.planner not in (None, "sft")


def _read_chat(folder: Path, config: Config, options: Options) -> Chat:
    given = options.tokenizer or (folder if (folder / TOKENIZER).is_file() else None)
    path, backbone = locate_tokenizer(given, folder, HUB_ID, (TOKENIZER,)), config.vlm_config
    tokenizer = read_tokenizer(path, needs_bos=False)
    check_size(tokenizer, backbone.text_config.vocab_size)
    image_marks = backbone.vision_start_token_id, backbone.vision_end_token_id
    marks = tokenizer.encode("<|im_start|><|im_end|><|vision_start|><|vision_end|>")
    if tuple(marks[2:]) != image_marks:
        raise LoadError(f"{path} is not this model's tokenizer: it lacks its marks of a turn or of an image")
    return Chat(tokenizer, (marks[0], marks[1]), image_marks, _reasons(options))


def _read_car(preset: str | None) -> Robot:
    """Without a preset, the keys are Waymo's, and the frames' sizes follow from the config."""
    robot = read_robot(preset or "waymo")
    if sorted(robot.state_names) != sorted(STATE_NAMES) or robot.actions.names != ACTION_NAMES:
        raise LoadError(
            f"--preset {preset}: Qwen-Drive needs the state and the actions that waymo.toml names"
        )
    return robot if preset else robot.model_copy(update={"qwen_drive": None})


def _groups(config: Config, robot: Robot) -> tuple[Group, Group]:
    patch, earlier = config.image_patch_size, len(FRAMES) - len(VIEWS)
    if robot.qwen_drive:
        past, present = robot.qwen_drive.past, robot.qwen_drive.present
    else:
        budgets = config.history_image_pixels, config.current_image_pixels
        past, present = (fit_grid(USUAL_FRAME, patch, pixels).size(patch) for pixels in budgets)
    if not all((*past, *present)) or not all((*fit_grid(past, patch), *fit_grid(present, patch))):
        raise LoadError("history_image_pixels or current_image_pixels leaves a frame no row of tokens")
    return Group(0, earlier, past, patch), Group(earlier, len(VIEWS), present, patch)


def _model(config: Config, tensors: Tensors, chat: Chat, options: Options, format: str) -> Model:
    robot, is_random = _read_car(options.preset), isinstance(tensors, RandomTensors)
    (past, present), shape = _groups(config, robot), (config.num_future_points, len(ACTION_NAMES))
    cameras = (
        Camera((f"{view}_minus{-tick}",), past.size) if tick else Camera((view,), present.size)
        for view, tick in FRAMES
    )
    signature = Signature(
        tuple(replace(camera, keeps_proportions=not is_random) for camera in cameras),
        ("state",),
        len(STATE_NAMES),
        len(ACTION_NAMES),
        shape,
        robot,
        action_range=tuple((-scale, scale) for scale in config.trajectory_scale),
        fixed_noise=torch.randn(shape, generator=torch.Generator().manual_seed(config.noise_seed)).numpy(),
        prompts=() if is_random else COMMANDS,
    )
    processor = DriveProcessor(config, signature, chat, past, present)
    workload = processor.workload(options.steps or config.num_inference_steps)
    network, *more = (ReasoningNetwork, chat.closing) if chat.reasons else (DriveNetwork,)
    return Model(
        FAMILY,
        processor,
        builder(tensors, (PLANNER,), network, config, workload, *more),
        count_parameters(tensors.shapes),
        workload.steps,
        is_random,
        format,
        tensors.files,
        metadata={"planner": options.planner or "sft", "prompts": list(COMMANDS)},
        continues=False,
        explain=processor.explain if chat.reasons else None,
        probe=replace(processor, is_probe=True),
    )
