"""The `.pt` files of FastWAM's own repository. They hold weights alone, so a preset says the rest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.parts import Parts, find_parts
from qi_models.fastwam.processor import FastWamProcessor
from qi_models.fastwam.tensors import STATE, Sizes, canonical_names, check_sizes
from qi_models.fastwam.video import VideoPlan, draw_noise
from qi_models.files import Stored, first_line, read_json, stamp
from qi_models.interface import Camera, Options, Signature
from qi_models.normalize import Normalizer, check_statistics
from qi_models.robot import FastWam, Robot, read_robot
from qi_models.sampler import Euler
from qi_models.weights import Rows, Tensors, pick, release_pages

STEPS, SHIFT, SEED, STATE_LIMIT = 10, 5.0, 42, 5.0
STD_EPSILON, LEAST_RANGE = np.float32(1e-8), 1e-4
STATISTICS = "dataset_stats.json"


class Statistics(Stored):
    global_min: list[float]
    global_max: list[float]
    global_mean: list[float]
    global_std: list[float]


class Keyed(Stored):
    default: Statistics


class StatisticsFile(Stored):
    state: Keyed
    action: Keyed


class PickledTensors:
    """Read with `weights_only`, which runs no code. The file is mapped, not loaded."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise LoadError(f"{path} is missing; a .pt checkpoint must be a file on this machine")
        self.files: Sequence[Path] = [path]
        self._stamp, self.rename = stamp(self.files), canonical_names
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        except Exception as error:  # Whatever its unpickler or its zip reader meets.
            cause = first_line(error).partition(".")[0]
            raise LoadError(f"{path} is cut short, or holds more than tensors: {cause}") from error
        stored: dict[str, Any] = {}
        for part in ("mot", STATE):
            if not (isinstance(content, dict) and isinstance(content.get(part), dict)):
                raise LoadError(f"{path} has no {part!r}, so it is not a FastWAM checkpoint")
            stored |= {f"{part}.{key}": tensor for key, tensor in content[part].items()}
        for key, tensor in stored.items():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1):
                raise LoadError(f"{path}: {key} is not a tensor of floats")
        self._tensors = {name: stored[key].detach() for name, key in canonical_names(list(stored)).items()}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        if not self.files[0].is_file() or stamp(self.files) != self._stamp:
            raise LoadError(f"{self.files[0]} has changed since it was opened")
        tensor = pick(self._tensors[name], rows).to(device).to(dtype, copy=device.type == "cpu")
        release_pages(self.files, device)
        return tensor


def read(path: Path, options: Options) -> tuple[Tensors, Sizes, Parts, FastWamProcessor]:
    tensors = PickledTensors(path)
    sizes = check_sizes(tensors.shapes, path)
    # The variants have the same tensors, and the repository has changed its default shift.
    if not (options.preset and options.variant and options.shift):
        raise LoadError(
            f"{path} does not record how it was trained: pass --preset, --variant (base, joint or idm) and "
            "--shift. The paper's *_uncond_*.pt files take --variant base --shift 5"
        )
    robot, training = find_robot(options.preset)
    source = _find_statistics(path, options.statistics)
    statistics = read_json(source, StatisticsFile)
    state, actions = (
        _normalizer(f"{name} in {source}", getattr(statistics, name).default, training)
        for name in ("state", "action")
    )
    parts = find_parts(path.parent, options, sizes.video.text_width)
    return tensors, sizes, parts, make_processor(robot, training, sizes, parts, state, actions, options)


def find_robot(preset: str) -> tuple[Robot, FastWam]:
    robot = read_robot(preset)
    if not robot.fastwam:
        raise LoadError(f"--preset {preset} has no [fastwam] table; libero and robotwin have one")
    return robot, robot.fastwam


def make_processor(
    robot: Robot,
    training: FastWam,
    sizes: Sizes,
    parts: Parts,
    state: Normalizer,
    actions: Normalizer,
    options: Options,
) -> FastWamProcessor:
    shape = (training.horizon, sizes.action_dim)
    signature = Signature(
        tuple(Camera(robot.cameras[key][:1], tile[2:]) for key, tile in training.tiles.items()),
        ("state",),
        sizes.state_dim,
        sizes.action_dim,
        shape,
        robot,
        fixed_noise=draw_noise(shape, SEED).numpy(),
        switches=tuple(index for index, name in enumerate(robot.actions.names) if name in training.grippers),
    )
    return FastWamProcessor(
        signature,
        Mosaic(tuple(training.tiles.values()), quantized=True, crops=training.resize == "crop"),
        Euler(STEPS, shape, shift=SHIFT),
        VideoPlan(training.video_frames, training.video_shift, SEED),
        parts.tokenize,
        parts.encoder,
        state,
        actions,
        STATE_LIMIT,
        repairs_text=True,
        kind=options.variant or "base",
    )


def _find_statistics(path: Path, given: str | None) -> Path:
    if given:
        return Path(given).expanduser()
    beside = [path.with_name(f"{path.stem}_{STATISTICS}"), path.with_name(STATISTICS)]
    if found := next(filter(Path.is_file, beside), None):
        return found
    raise LoadError(f"{beside[0]} is missing; pass --statistics FILE, the {STATISTICS} of the training run")


def _normalizer(source: str, statistics: Statistics, training: FastWam) -> Normalizer:
    is_range = training.normalization == "min/max"
    names = ("min", "max") if is_range else ("mean", "std")
    origin, other = (np.array(getattr(statistics, f"global_{name}"), np.float32) for name in names)
    check_statistics(source, origin, other, is_range)
    if not is_range:
        spread = other + STD_EPSILON
        return Normalizer(origin, spread, spread).holding_constants(source, other <= STD_EPSILON)
    # A joint that hardly moved is only shifted, to start at zero.
    still = other - origin < LEAST_RANGE
    spread = np.where(still, 2, other - origin)
    return Normalizer(origin - still, spread, spread, centered=True)
