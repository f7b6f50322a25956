"""What FastWAM adds to the shared classes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import huggingface_hub
import numpy as np
from pydantic import Field

from qi_models import interface, sampler
from qi_models.errors import LoadError
from qi_models.interface import Floats
from qi_models.robot import Count, Name, Names, Positive, Robot, Table
from qi_models.robot import read_robot as _read_robot
from qi_models.sampler import Arrays, Prefix
from qi_models.sources import fetch_hub_file

Offset = Annotated[int, Field(ge=0, le=1024)]


class Tile(NamedTuple):
    top: Offset
    left: Offset
    height: Count
    width: Count


class FastWam(Table):
    """What a config of FastWAM's own repository says, and its checkpoints do not record."""

    tiles: Annotated[dict[Name, Tile], Field(min_length=1)]
    resize: Literal["stretch", "crop"]
    normalization: Literal["min/max", "z-score"]
    grippers: Names
    horizon: Count = 32
    video_frames: Annotated[int, Field(ge=5, le=129)] = 9
    video_shift: Positive = 5


class FastWamRobot(Robot):
    fastwam: FastWam | None = None


def read_robot(preset: str) -> FastWamRobot:
    robot = _read_robot(str(Path(__file__).with_name("robotwin.toml")) if preset == "robotwin" else preset)
    table: dict[str, object] | None = None
    if preset == "libero":
        tiles = dict(zip(robot.cameras, [(0, 0, 224, 224), (0, 224, 224, 224)], strict=True))
        table = {"tiles": tiles, "resize": "crop", "normalization": "min/max", "grippers": "gripper"}
    if preset == "robotwin":
        places = [(0, 0, 256, 320), (256, 0, 128, 160), (256, 160, 128, 160)]
        tiles = dict(zip(robot.cameras, places, strict=False))
        table = {"tiles": tiles, "resize": "stretch", "normalization": "z-score", "grippers": []}
    return FastWamRobot.model_construct(**dict(robot), fastwam=table and FastWam.model_validate(table))


@dataclass(frozen=True)
class Options(interface.Options):
    tasks: Sequence[str] = ()
    variant: Literal["base", "joint", "idm"] | None = None
    shift: float | None = None


@dataclass(frozen=True)
class Signature(interface.Signature):
    fixed_noise: Floats | None = field(default=None, compare=False)
    switches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Model(interface.Model):
    learn_prompts: Callable[[Sequence[str]], Future[None] | None] | None = None


@dataclass(frozen=True)
class Euler(sampler.Euler):
    shift: float = 1

    @property
    def times(self) -> list[float]:
        return [self.shift * time / (1 + (self.shift - 1) * time) for time in super().times]

    @cached_property
    def lengths(self) -> list[float]:
        return (-np.diff([*self.times[: self.steps], 0])).tolist()

    @cached_property
    def unguided(self) -> Arrays:
        arrays = dict(sampler.Euler(self.steps, self.shape).unguided)
        strides = np.empty_like(arrays["strides"])
        strides.T[:] = np.negative(self.lengths)
        return arrays | {"strides": strides}

    def continuing(self, prefix: Prefix) -> Arrays:
        arrays = {name: array.copy() for name, array in self.unguided.items()}
        (rows, width), (times, gains) = prefix.actions.shape, self._gains
        arrays["committed"][0, :rows, :width] = prefix.actions
        pulls = np.minimum(gains * np.c_[self.lengths], prefix.max_guidance / self.steps) * prefix.weights()
        arrays["pulls"][:, 0, :rows, 0] = pulls
        arrays["strides"][:, 0, :rows, 0] += pulls * times
        return arrays


def locate_tokenizer(given: Path | None, checkpoint: Path, hub_id: str, names: tuple[str, ...]) -> Path:
    path = given if given and given.is_file() else (given or checkpoint / "tokenizer") / names[0]
    if path.is_file():
        return path
    if given:
        raise LoadError(f"--tokenizer {given} is neither a file nor a folder with {names[0]}")
    cached = huggingface_hub.try_to_load_from_cache(hub_id, names[0])
    return Path(cached) if isinstance(cached, str) else fetch_hub_file(hub_id, names[0])
