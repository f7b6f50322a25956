"""A robot's description: what its controller sends, and what its actions mean. See docs/robots.md."""

import math
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    model_validator,
)

from qi_models.errors import LoadError
from qi_models.files import read_toml, validate

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("robots").glob("*.toml"))}
RESERVED_KEYS = {"prompt", "task", "noise", "seed", "last_action", "committed_actions"}

Name = Annotated[str, Field(pattern=r"^[^\x00-\x20\x7f]([^\x00-\x1f\x7f]{0,126}[^\x00-\x20\x7f])?$")]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
Count = Annotated[int, Field(ge=1, le=1024)]
Offset = Annotated[int, Field(ge=0, le=1024)]
Side = Annotated[int, Field(ge=8, le=2048)]
Number = Annotated[FiniteFloat, Field(strict=True)]
Positive = Annotated[Number, Field(gt=0)]
Plain = str | bool | int | FiniteFloat


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Actions(Table):
    names: Annotated[Names, Field(min_length=1)]
    space: Literal["joint_position", "joint_velocity", "end_effector_pose", "end_effector_delta"] | None = (
        None
    )


class Joint(Table):
    unit: Literal["rad", "deg", "m", "mm", "rad/s", "deg/s", "m/s", "fraction", "percent"] | None = None
    low: Number = -math.inf
    high: Number = math.inf
    step: Positive = math.inf


class Openpi(Table):
    """What an openpi training config says, and its checkpoints do not record."""

    horizon: Count
    delta: Names
    state_in_prompt: bool | None = None
    statistics: Name | None = None
    optional_cameras: Names = ()
    convention: Literal["none", "aloha", "unitree_g1"] = "none"
    default_prompt: str | None = None
    max_tokens: Count | None = None
    black_views: Annotated[tuple[Annotated[int, Field(ge=0, le=2)], ...], Field(max_length=2)] | None = None
    lora_scale: Positive | None = None
    nested: Names = ()
    channels_first: bool = False


def _whole_latents(frames: int) -> int:
    if frames % 4 != 1:
        raise ValueError("it must be one more than a multiple of 4")
    return frames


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
    video_frames: Annotated[int, Field(ge=5, le=129), AfterValidator(_whole_latents)] = 9
    video_shift: Positive = 5


class MiniCpm(Table):
    """How a robot stood in MiniCPM-RobotManip's training, which its checkpoints do not record."""

    embodiment: Offset
    channels: tuple[Offset, ...]
    introduction: str = ""


class QwenDrive(Table):
    """The heights and widths to which the makers' scene files resize the frames."""

    past: tuple[Side, Side]
    present: tuple[Side, Side]


class Robot(Table):
    version: Literal[1]
    name: str
    """As `--preset` had it."""
    cameras: Annotated[dict[Name, Names], Field(min_length=1)]
    """For each key of an observation, the names by which checkpoints know that camera."""
    state: Annotated[dict[Name, Annotated[Names, Field(min_length=1)]], Field(min_length=1)]
    actions: Actions
    joints: dict[Name, Joint] = {}
    metadata: dict[str, Plain | list[Plain]] = {}
    openpi: Openpi | None = None
    fastwam: FastWam | None = None
    minicpm_robot: MiniCpm | None = None
    qwen_drive: QwenDrive | None = None

    @property
    def state_names(self) -> tuple[str, ...]:
        return tuple(name for names in self.state.values() for name in names)

    def joint(self, name: str) -> Joint:
        return self.joints.get(name, Joint())

    def key_of(self, camera: str) -> str | None:
        """The key of a checkpoint's camera, which the file may name by its last part."""
        spellings = {camera, camera.rpartition(".")[2]}
        return next((key for key, names in self.cameras.items() if spellings & set(names)), None)

    def trained_with(self, **changes: Any) -> "Robot":
        assert self.openpi
        return self.model_copy(update={"openpi": self.openpi.model_copy(update=changes)})

    @model_validator(mode="after")
    def _check_names(self) -> "Robot":
        cameras = [name for names in self.cameras.values() for name in names]
        for names in (cameras, self.state_names, self.actions.names, [*self.cameras, *self.state]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{repeated[0]!r} is there twice")
        for key in RESERVED_KEYS & {*self.cameras, *self.state}:
            raise ValueError(f"the key {key!r} has another meaning in an observation")
        for name, joint in self.joints.items():
            known = self.actions.names + (() if joint.model_fields_set - {"unit"} else self.state_names)
            if name not in known:
                raise ValueError(f"joints.{name}: expected one of {', '.join(dict.fromkeys(known))}")
            if joint.low > joint.high:
                raise ValueError(f"joints.{name}: low is above high")
        if self.openpi:
            self._check_openpi(self.openpi)
        if self.fastwam:
            self._check_fastwam(self.fastwam)
        if self.minicpm_robot:
            self._check_minicpm(self.minicpm_robot)
        return self

    def _check_minicpm(self, minicpm: MiniCpm) -> None:
        channels = minicpm.channels
        if {len(self.state_names), len(self.actions.names), len(set(channels))} != {len(channels)}:
            raise ValueError("minicpm_robot.channels: expected another for each state value and its action")
        if not minicpm.introduction.isprintable():
            raise ValueError("minicpm_robot.introduction: it has an invisible character")

    def _check_fastwam(self, fastwam: FastWam) -> None:
        if unknown := [key for key in fastwam.tiles if not self.cameras.get(key)]:
            raise ValueError(f"fastwam.tiles: {unknown[0]!r} is not a key with a name under cameras")
        if unknown := [name for name in fastwam.grippers if name not in self.actions.names]:
            raise ValueError(f"fastwam.grippers: {unknown[0]!r} is not an action")

    def _check_openpi(self, openpi: Openpi) -> None:
        actions, state = self.actions.names, self.state_names
        for name in openpi.delta:
            if name not in actions[: len(state)]:
                raise ValueError(f"openpi.delta: {name!r} is not an action with a state value at its place")
            if name in state and state.index(name) != actions.index(name):
                raise ValueError(f"openpi.delta: {name!r} has different places in the state and the actions")
        if unknown := [key for key in openpi.optional_cameras if key not in self.cameras]:
            raise ValueError(f"openpi.optional_cameras: {unknown[0]!r} is not a key under cameras")
        if not (openpi.default_prompt or "").isprintable():
            raise ValueError(f"openpi.default_prompt: {openpi.default_prompt!r} has an invisible character")
        size = {"aloha": 14, "unitree_g1": 16}.get(openpi.convention)
        if size and {len(state), len(actions)} != {size}:
            raise ValueError(f"openpi.convention: {openpi.convention} needs {size} state values and actions")


def is_file(preset: str) -> bool:
    return preset.lower().endswith(".toml")


def read_robot(preset: str) -> Robot:
    if not is_file(preset) and preset not in BUILT_IN:
        raise LoadError(
            f"--preset {preset}: this checkpoint takes a robot: {', '.join(BUILT_IN)} or FILE.toml"
        )
    path = BUILT_IN.get(preset) or Path(preset).expanduser()
    if "name" in (content := read_toml(path)):
        raise LoadError(f"{path}: name is not a key; a robot goes by its file's name")
    return validate(content | {"name": preset}, Robot, str(path))
