"""How openpi processes observations. Its checkpoints record neither robot nor prompt format, so the user
names a config or describes the robot."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qi_kernels.frames import Canvas
from qi_models import buckets
from qi_models.errors import LoadError
from qi_models.files import Stored, read_json
from qi_models.interface import Camera, Options, Signature
from qi_models.joints import AlohaJoints, Joints, UnitreeJoints
from qi_models.normalize import Normalizer, check_statistics
from qi_models.orbax import OrbaxArrays
from qi_models.paligemma import prompt
from qi_models.paligemma.jax import JaxTensors
from qi_models.paligemma.tensors import Backbone
from qi_models.processor import Capacity, FlowProcessor, PromptFormat
from qi_models.robot import BUILT_IN, Count, Openpi, Robot, is_file, read_robot
from qi_models.tokenizer import Tokenizer, hashing_tokenizer, locate_tokenizer, read_tokenizer

SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
CONVENTIONS = {"none": Joints, "aloha": AlohaJoints, "unitree_g1": UnitreeJoints}
TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"
TOKENIZER_FILES = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
EPSILON = 1e-6

LIBERO_DELTAS = {"horizon": 50, "delta": ("dx", "dy", "dz", "drx", "dry", "drz")}
DROID_POSITIONS = {"delta": tuple(f"joint{number}" for number in range(1, 8))}
FAST_LIBERO = LIBERO_DELTAS | {"horizon": 10, "max_tokens": 180, "black_views": (2,)}
FAST_DROID = {"horizon": 10, "black_views": (1,)}
MAX_TOKENS = {"pi0": 48, "pi05": 200, "pi0_fast": 250}
SIMULATION = "lerobot/aloha_sim_transfer_cube_human"
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "pi0_libero": ("libero", LIBERO_DELTAS),
    "pi0_libero_low_mem_finetune": ("libero", LIBERO_DELTAS),
    "pi05_libero": ("libero", {}),
    "pi0_droid": ("droid", {"horizon": 10}),
    "pi05_droid": ("droid", {}),
    "pi05_droid_finetune": ("droid", {"horizon": 16}),
    "pi05_full_droid_finetune": ("droid", DROID_POSITIONS | {"horizon": 16}),
    "pi05_droid_jointpos_polaris": ("droid", DROID_POSITIONS),
    "pi0_droid_jointpos_polaris": ("droid", DROID_POSITIONS | {"horizon": 10, "max_tokens": 100}),
    "pi0_droid_jointpos_100k_polaris": ("droid", DROID_POSITIONS | {"horizon": 10, "max_tokens": 100}),
    "pi0_aloha": ("aloha", {}),
    "pi05_aloha": ("aloha", {}),
    "pi0_aloha_towel": ("aloha", {"default_prompt": "fold the towel"}),
    "pi0_aloha_tupperware": (
        "aloha",
        {"default_prompt": "open the tupperware and put the food on the plate"},
    ),
    "pi0_aloha_pen_uncap": ("aloha", {"default_prompt": "uncap the pen"}),
    "pi05_aloha_pen_uncap": ("aloha", {"default_prompt": "uncap the pen"}),
    "pi0_aloha_sim": ("aloha", {"statistics": SIMULATION, "delta": (), "default_prompt": "Transfer cube"}),
    "pi0_unitree_g1": ("unitree_g1", {}),
    "pi05_unitree_g1": ("unitree_g1", {}),
    "pi0_fast_libero": ("libero", FAST_LIBERO),
    "pi0_fast_libero_low_mem_finetune": ("libero", FAST_LIBERO),
    "pi0_fast_droid": ("droid", FAST_DROID),
    "pi0_fast_full_droid_finetune": (
        "droid",
        FAST_DROID | DROID_POSITIONS | {"horizon": 16, "max_tokens": 180},
    ),
}
"""Each is a built-in robot, and what differs from the [openpi] table of its file."""


class Network(NamedTuple):
    family: str
    backbone: Backbone
    capacity: Capacity


class Recorded(Stored):
    """What openpi's converter writes to config.json."""

    action_horizon: Count | None = None


class Statistics(Stored):
    mean: list[float]
    std: list[float]
    q01: list[float] | None = None
    q99: list[float] | None = None


class StatisticsFile(Stored):
    norm_stats: dict[str, Statistics]


def open_jax(folder: Path, options: Options) -> JaxTensors:
    training = read_robot(options.preset).openpi if options.preset and is_file(options.preset) else None
    arrays = OrbaxArrays(folder / "params", options.cache_dir)
    return JaxTensors(arrays, training.lora_scale if training else None)


def find_robot(preset: str | None, family: str) -> Robot:
    if preset and is_file(preset):
        robot = read_robot(preset)
        if family == "pi05" and _training(robot).state_in_prompt is None:
            raise LoadError(
                f"{preset}: pi0.5 needs openpi.state_in_prompt, the config's discrete_state_input"
            )
        if family == "pi0_fast" and _training(robot).black_views is None:
            raise LoadError(f"{preset}: pi0-FAST needs openpi.black_views, the black frames that it saw")
        return robot
    name = preset if preset in CONFIGS else f"{family}_{preset}"
    if name not in (configs := _configs(family)):
        choices = ", ".join([*(robot for robot in _built_in() if f"{family}_{robot}" in configs), *configs])
        fault = f"--preset {preset} does not fit" if preset else "--preset is needed for"
        raise LoadError(
            f"{fault} this {family} model in openpi's format; choose from {choices}, or FILE.toml"
        )
    built_in, changes = CONFIGS[name]
    return read_robot(built_in).trained_with(**changes)


def read_processor(folder: Path, network: Network, options: Options) -> FlowProcessor:
    if options.lerobot_version:
        raise LoadError(f"--lerobot-version is for LeRobot's checkpoints, and {folder} is openpi's")
    robot = _with_recorded_horizon(find_robot(options.preset, network.family), folder, network.family)
    path = _find_statistics(folder / "assets", robot, options.statistics)
    statistics = read_json(path, StatisticsFile).norm_stats
    state, actions = (
        _normalizer(statistics.get(key), f"{key!r} in {path}", len(names), quantiles=network.family != "pi0")
        for key, names in (("state", robot.state_names), ("actions", robot.actions.names))
    )
    download = partial(buckets.fetch, TOKENIZER, options.cache_dir)
    tokenizer = read_tokenizer(
        locate_tokenizer(options.tokenizer, folder, prompt.PALIGEMMA, TOKENIZER_FILES, download)
    )
    return _make_processor(robot, network, tokenizer, state, actions)


def _make_processor(
    robot: Robot, network: Network, tokenizer: Tokenizer, state: Normalizer, actions: Normalizer
) -> FlowProcessor:
    family, backbone, capacity = network
    training, side = _training(robot), backbone.image_side
    cameras = tuple(
        Camera((slot,), (side, side), "optional" if key in training.optional_cameras else "required")
        for slot in SLOTS
        if (key := robot.key_of(slot))
    )
    if not cameras:
        raise LoadError(f"{robot.name}: no camera goes to one of openpi's: {', '.join(SLOTS)}")
    dims, noise_shape = (len(state.origin), len(actions.origin)), (training.horizon, capacity.action_width)
    return FlowProcessor(
        capacity,
        Signature(cameras, ("state",), *dims, noise_shape, robot, training.default_prompt),
        Canvas(side, backbone.vision.patch, pad=-1.0, quantized=True),
        tokenizer,
        _prompt_format(family, training),
        max_tokens=training.max_tokens or MAX_TOKENS[family],
        state_normalizer=state,
        action_normalizer=actions,
        relative=tuple(index for index, name in enumerate(robot.actions.names) if name in training.delta),
        joints=CONVENTIONS[training.convention](),
    )


def random_processor(network: Network, options: Options) -> FlowProcessor:
    """With a preset, openpi's config for it. Without, two cameras under LeRobot's kind of names."""
    robot = find_robot(options.preset or "libero", network.family)
    if not options.preset:
        robot = robot.trained_with(state_in_prompt=True, delta=())
    state, actions = (Normalizer.identity(len(names)) for names in (robot.state_names, robot.actions.names))
    processor = _make_processor(
        robot, network, hashing_tokenizer(network.capacity.vocabulary), state, actions
    )
    if options.preset:
        return processor
    cameras = tuple(Camera((f"observation.images.{name}",), (224, 224)) for name in ("top", "wrist"))
    signature = replace(processor.signature, cameras=cameras, state_names=("observation.state",), robot=None)
    return replace(processor, signature=signature)


def _configs(family: str) -> list[str]:
    is_fast = family == "pi0_fast"
    return [name for name in CONFIGS if name.startswith(f"{family}_") and ("_fast_" in name) == is_fast]


def _prompt_format(family: str, training: Openpi) -> PromptFormat:
    if family == "pi0_fast":
        return prompt.openpi_fast
    return prompt.with_state if family == "pi05" and training.state_in_prompt else prompt.openpi_task


def _training(robot: Robot) -> Openpi:
    if not robot.openpi:
        raise LoadError(f"{robot.name} needs an [openpi] table for this checkpoint, with horizon and delta")
    return robot.openpi


def _with_recorded_horizon(robot: Robot, folder: Path, family: str) -> Robot:
    path, stated = folder / "config.json", _training(robot).horizon
    horizon = read_json(path, Recorded).action_horizon if path.exists() else None
    if horizon in (None, stated):
        return robot
    if is_file(robot.name):
        raise LoadError(f"{path} records a horizon of {horizon}, and {robot.name} says {stated}")
    # A different horizon may be the only sign of a config whose actions mean something else.
    names = (name for name in _configs(family) if CONFIGS[name][0] == robot.name)
    if rivals := [name for name in names if _training(find_robot(name, family)).horizon == horizon]:
        raise LoadError(f"{path} records a horizon of {horizon}: use --preset {' or '.join(rivals)}")
    return robot.trained_with(horizon=horizon)


def _built_in() -> dict[str, Openpi]:
    return {name: training for name in BUILT_IN if (training := read_robot(name).openpi)}


def _find_statistics(assets: Path, robot: Robot, chosen: str | None) -> Path:
    found = {
        path.parent.relative_to(assets).as_posix(): path for path in sorted(assets.rglob("norm_stats.json"))
    }
    wanted = chosen or _training(robot).statistics
    if wanted in found:
        return found[wanted]
    if len(found) == 1:
        # A fine-tune's one set is named after its own data. A stock set means that the preset is wrong.
        stock = {SIMULATION, *(training.statistics for training in _built_in().values())}
        if not wanted or not (chosen or is_file(robot.name) or stock & set(found)):
            return found.popitem()[1]
    missing = (
        f"{assets / wanted / 'norm_stats.json'} are missing" if wanted else f"in {assets} are not one set"
    )
    others = f"; choose with --statistics from {', '.join(found)}" if found else ""
    raise LoadError(f"the statistics {missing}{others}")


def _normalizer(statistics: Statistics | None, name: str, dim: int, quantiles: bool) -> Normalizer:
    if statistics is None:
        raise LoadError(f"the statistics of {name} are missing")
    pair = (statistics.q01, statistics.q99) if quantiles else (statistics.mean, statistics.std)
    if None in pair:
        raise LoadError(f"the statistics of {name} have no q01 and q99, which pi0.5 and pi0-FAST need")
    origin, other = map(np.array, pair)
    check_statistics(name, origin, other, quantiles)
    spread = other - origin if quantiles else other
    # Older files are padded with zeros to the model's width.
    if len(origin) < dim or (spread[dim:] > EPSILON).any():
        raise LoadError(
            f"the statistics of {name} are for {len(np.trim_zeros(spread, 'b'))} values; the preset has {dim}"
        )
    origin, spread = origin[:dim], spread[:dim]
    normalizer = Normalizer(origin, spread + EPSILON, spread + EPSILON, centered=quantiles)
    return normalizer.holding_constants(name, spread <= EPSILON)
