"""All that the engine and the server know of a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.frames import Frame
from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_models.files import default_cache
from qi_models.robot import Robot, read_robot
from qi_models.sampler import Prefix

Floats = NDArray[np.floating[Any]]
Image = NDArray[Any]
"""uint8, or float in [0, 1]."""
Ranges = tuple[tuple[float, float], ...]
"""For each joint, the lowest and highest of its usual values in training."""
MAX_CAMERAS = 16
WARM_UP_PROMPT = "wait"
TOKEN_STAGE = "token"
FAMILY_OPTIONS = (
    *("steps", "lerobot_version", "statistics", "embodiment", "action_tokenizer"),
    *("dit_cache", "variant", "shift", "predict_frames", "planner", "guidance", "prompt_format"),
)


@dataclass(frozen=True)
class Options:
    """What the user may say about a checkpoint, because its files do not."""

    preset: str | None = None
    tokenizer: Path | None = None
    steps: int | None = None
    optional_cameras: Sequence[str] = ()
    lerobot_version: Literal["0.4", "0.5"] | None = None
    statistics: str | None = None
    embodiment: str | None = None
    action_tokenizer: Path | None = None
    base_model: str | None = None
    dit_cache: bool | Sequence[int] = False
    tasks: Sequence[str] = ()
    variant: Literal["base", "joint", "idm"] | None = None
    shift: float | None = None
    predict_frames: bool = False
    planner: Literal["sft", "sft-reasoning", "rl"] | None = None
    guidance: float | None = None
    prompt_format: Literal["text", "json"] | None = None
    onnx_providers: Sequence[str] = ()
    cache_dir: Path = field(default_factory=default_cache)

    def refuse_others(self, family: str, *taken: str) -> None:
        """An option that is silently ignored would pass for one that took effect."""
        for name in FAMILY_OPTIONS:
            if getattr(self, name) and name not in taken:
                raise LoadError(f"--{name.replace('_', '-')} is not for {family}")

    @classmethod
    def among(cls, settings: object) -> "Options":
        """From the settings of the same names."""
        return cls(**{option.name: getattr(settings, option.name) for option in fields(cls)})


@dataclass(frozen=True)
class Camera:
    names: tuple[str, ...]
    """The keys it may arrive under, the robot's own first."""
    size: tuple[int, int]
    """Height and width in training. Any other size is resized as training would have."""
    presence: Literal["required", "optional", "unused"] = "required"
    keeps_proportions: bool = False
    """Frames of other proportions than `size` are refused."""


@dataclass(frozen=True)
class Signature:
    cameras: tuple[Camera, ...]
    state_names: tuple[str, ...]
    state_dim: int
    action_dim: int
    noise_shape: tuple[int, int]
    robot: Robot | None = None
    default_prompt: str | None = None
    action_names: tuple[str, ...] = ()
    state_range: Ranges = ()
    """In the robot's units. Empty without statistics."""
    action_range: Ranges = ()
    """As the statistics have it, so of offsets where actions are relative."""
    fixed_noise: Floats | None = field(default=None, compare=False)
    """For calls that bring none, where the training stack draws the same at every call."""
    switches: tuple[int, ...] = ()
    """The actions of which a robot gets only the sign."""
    unused_rows: int = 0
    """Those at the end of the model's chunk that training left out."""
    prompts: tuple[str, ...] = ()
    """The only ones that the model takes, if it does not take any."""

    def __post_init__(self) -> None:
        if all(camera.presence == "unused" for camera in self.cameras):
            raise LoadError("the checkpoint lists no camera")
        if len(self.cameras) > MAX_CAMERAS:
            raise LoadError(f"the checkpoint lists {len(self.cameras)} cameras; the limit is {MAX_CAMERAS}")

    @property
    def horizon(self) -> int:
        return self.noise_shape[0] - self.unused_rows

    def made_up_prompt(self, usual: str) -> str:
        return self.prompts[0] if self.prompts else usual

    def switched(self, actions: Floats) -> Floats:
        """Apart from `Processor.decode`, so that a check of rounding errors sees no jump."""
        for index in self.switches:
            np.sign(actions[..., index], out=actions[..., index])
        return actions

    def with_optional(self, names: Sequence[str]) -> "Signature":
        def spellings(camera: Camera) -> list[str]:
            key = self.robot and self.robot.key_of(camera.names[0])
            return [key, *camera.names] if key else list(camera.names)

        known = [name for camera in self.cameras for name in spellings(camera)]
        if unknown := [name for name in names if name not in known]:
            raise LoadError(f"--optional-camera {unknown[0]}: the model's cameras are {', '.join(known)}")
        cameras = (replace(c, presence="optional") if {*spellings(c)} & {*names} else c for c in self.cameras)
        return replace(self, cameras=tuple(cameras))


class Observation(NamedTuple):
    """Checked and finite. Images are HWC, one for each camera of the signature, None where absent."""

    images: Sequence[Image | None]
    state: Floats
    prompt: str
    noise: Floats


Variant = tuple[int, ...]
"""The sizes that are fixed in a graph. One is captured for each variant.

The last is room for a length that is data, so calls that differ in it alone can run under the largest.
"""


class Call(NamedTuple):
    """What one run of a network reads."""

    variant: Variant
    arrays: Mapping[str, NDArray[Any]]
    frames: Sequence[Frame]


class Processor(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def relative(self) -> tuple[int, ...]:
        """The actions that the model gives as offsets from the state."""

    @property
    def trained_delay(self) -> int:
        """The most committed actions that training clamped; 0 if it clamped none."""

    def encode(self, observation: Observation) -> Call: ...

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Mapping[str, NDArray[Any]]:
        """The arrays that replace those of `encode`, so that the chunk continues committed actions."""

    def decode(self, output: Floats, observation: Observation) -> Floats:
        """Actions in the robot's units."""

    def samples(self, observation: Observation) -> list[Call]:
        """A call of every variant that `encode` can return, the likeliest first."""

    def count_tokens(self, prompt: str, state: Floats) -> int: ...


Stage = Callable[[Tensor], Tensor]


class Network(Protocol):
    @property
    def buffers(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each array of a call."""

    def stages(self, inputs: Mapping[str, Tensor], variant: Any, brief: bool = False) -> dict[str, Stage]:
        """The first takes the frame buffers, [batch, bytes], and each other one the last one's result.

        `inputs` has the requests' arrays, joined along their first dimension.
        `brief` ones do each kind of operation, in its usual company, only a few times. They are for tuning.
        """


@runtime_checkable
class WorldNetwork(Network, Protocol):
    def predict_frames(self, inputs: Mapping[str, Tensor], frames: Tensor) -> Iterator[Tensor]:
        """Yields after each slice of the work, last the pictures: uint8 [frames, height, width, 3].

        It shares only weights with the stages, so they may run between its slices.
        """


@runtime_checkable
class TokenNetwork(Network, Protocol):
    """Its `TOKEN_STAGE` takes no input, and adds a token to each request until all are `finished`.

    Any stages after it then run once. The call's result is `output`.
    """

    output: Tensor
    finished: Tensor


@runtime_checkable
class PromptNetwork(Network, Protocol):
    """It keeps what it makes of a prompt on the device, in numbered slots.

    A call's array `prompts` has a row for each of its prompts. The engine has each learnt, unless it is kept,
    and names their slots in the array `prompt_slots`.
    """

    prompt_slots: int

    def learn(self, prompt: Tensor, slot: Tensor) -> None: ...


class Build(Protocol):
    def __call__(
        self,
        ops: Ops,
        resident: bool = True,
        on_read: Callable[[int, int], None] | None = None,
        batch: int = 1,
    ) -> Network:
        """Unless `resident`, each layer is read from the checkpoint when it runs, and dropped after.

        `on_read` is told how many tensors of how many have been read. `batch` requests may run together.
        """


@dataclass(frozen=True)
class Model:
    """A checkpoint that has been checked, but whose weights are not read yet."""

    family: str
    processor: Processor
    build: Build
    parameters: int
    """How many stay in memory."""
    steps: int
    random: bool
    format: str = "random weights"
    files: Sequence[Path] = ()
    """Those that hold the weights."""
    reused_steps: tuple[int, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What else of the family's shapes the actions."""
    learn_prompts: Callable[[Sequence[str]], Future[None] | None] | None = None
    """Where a new prompt takes long: starts on them, and gives what to wait for. None once all are known."""
    continues: bool = True
    """Whether it can continue committed actions, by real-time chunking."""
    draws: bool = True
    """Whether its actions come from noise, in `steps`. Otherwise it writes at most so many tokens."""
    explain: Callable[[Floats], str] | None = None
    """From a call's output, the reasoning that the model wrote before it acted."""
    probe: Processor | None = None
    """Where rounding can change the actions outright, as it can a token: gives numbers that it cannot."""

    @property
    def comparable(self) -> "Model":
        """What to hold against the same model in another precision."""
        return replace(self, processor=self.probe, probe=None) if self.probe else self


class Shape(NamedTuple):
    """A benchmark's workload."""

    preset: str
    tokens: int


@dataclass(frozen=True)
class Family:
    name: str
    summary: str
    module: str
    """It has `open_checkpoint(folder, options)` and `open_random(name, tiny, options)`."""
    shapes: Mapping[str, Shape]
    types: tuple[str, ...] = ()
    """Other names by which a checkpoint's config.json knows it."""


def stand_in_signature(preset: str | None, side: int, noise_shape: tuple[int, int]) -> Signature:
    """For random weights: a preset's robot, or else two cameras under LeRobot's kind of names."""
    if not preset:
        cameras = tuple(Camera((f"observation.images.{name}",), (side, side)) for name in ("top", "wrist"))
        return Signature(cameras, ("observation.state",), 8, 7, noise_shape)
    robot = read_robot(preset)
    cameras = tuple(Camera(names[:1], (side, side)) for names in robot.cameras.values() if names)
    return Signature(
        cameras, ("state",), len(robot.state_names), len(robot.actions.names), noise_shape, robot
    )
