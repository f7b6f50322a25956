"""The parts of a LeRobot checkpoint that all its policies share: features and processor files."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator

from qi_models.errors import LoadError
from qi_models.files import Stored, read_json, validate
from qi_models.interface import Camera, Floats, Options, Signature
from qi_models.normalize import Normalizer, check_statistics
from qi_models.robot import Count, read_robot
from qi_models.weights import TensorFile

T = TypeVar("T")
STATE, ACTION = "observation.state", "action"
STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
RENAME, NORMALIZE, RELATIVE = (
    "rename_observations_processor",
    "normalizer_processor",
    "relative_actions_processor",
)
UNNORMALIZE, ABSOLUTE = "unnormalizer_processor", "absolute_actions_processor"
TOKENIZE = "tokenizer_processor"
EMPTY_CAMERA = "observation.images.empty_camera_"
PLUMBING = ("to_batch_processor", "device_processor")


Period = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Kind = Literal["VISUAL", "STATE", "ACTION", "ENV", "REWARD", "LANGUAGE"]
Modes = dict[Kind, Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]]


class Feature(Stored):
    type: Kind
    shape: Annotated[list[Annotated[int, Field(ge=1, le=2**14)]], Field(min_length=1)]
    is_reordered: bool = False

    @model_validator(mode="before")
    @classmethod
    def _note_order(cls, content: Any) -> Any:
        return (
            content | {"is_reordered": [*content][:1] == ["shape"]} if isinstance(content, dict) else content
        )


class PolicyConfig(Stored):
    type: str
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    chunk_size: Count
    max_state_dim: Count = 32
    action_feature_names: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _check_outputs(self) -> "PolicyConfig":
        if ACTION not in self.output_features:
            raise ValueError(f"it has no {ACTION!r} among its output_features")
        return self


class Tokenizing(Stored):
    max_length: Count
    tokenizer_name: str | None = None


class Step(Stored):
    registry_name: str
    config: dict[str, Any] = Field({})
    state_file: str | None = None


class StepsFile(Stored):
    steps: list[Step]


class Renaming(Stored):
    rename_map: dict[str, str] = Field({})


class Normalization(Stored):
    norm_map: Modes
    features: dict[str, Feature] = Field({})
    eps: Annotated[float, Field(ge=0, lt=1)] = 1e-8
    normalize_observation_keys: list[str] | None = None


class Relative(Stored):
    enabled: bool = False
    exclude_joints: tuple[str, ...] = ()
    action_names: list[str] | None = None


class Pipeline:
    """One processor file. An unknown step is refused, since skipping it would change the actions."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self.path = path
        self.steps: dict[str, Step] = {}
        for step in read_json(path, StepsFile).steps:
            name = RELATIVE if step.registry_name == "delta_actions_processor" else step.registry_name
            if name in PLUMBING:
                continue
            if name not in known or name in self.steps:
                raise LoadError(f"{path}: the step {name!r} is unknown or repeated")
            self.steps[name] = step

    def config(self, name: str, schema: type[T]) -> T:
        return validate(self.steps[name].config if name in self.steps else {}, schema, f"{self.path}, {name}")

    def require(self, *names: str) -> None:
        if tuple(name for name in self.steps if name in names) != names:
            raise LoadError(f"{self.path} must have these steps, in this order: {', '.join(names)}")

    def statistics(self, name: str, key: str) -> TensorFile:
        self.require(name)
        if not (state_file := self.steps[name].state_file):
            raise LoadError(
                f"{self.path} names no statistics for {key}; a base model needs fine-tuning first"
            )
        return TensorFile(self.path.with_name(Path(state_file).name))

    def normalizer(self, name: str, key: str, kind: Kind, dim: int, chosen: str | None) -> Normalizer:
        """Statistics outrank `dim`, because a fine-tune's config keeps its base model's shapes."""
        self.require(name)
        config = self.config(name, Normalization)
        mode, only = find_mode(config.norm_map, kind, self.path), config.normalize_observation_keys
        if mode == "IDENTITY" or (kind == "STATE" and only is not None and key not in only):
            return Normalizer.identity(dim, np.float32)

        file = self.statistics(name, key)
        normalizer = read_normalizer(file, _choose_set(file, key, chosen), mode, config.eps)
        if kind == "STATE" and key not in config.features:
            raise LoadError(f"{self.path} has statistics for {key}, but does not list it under features")
        return normalizer


class Processing(NamedTuple):
    """What LeRobot's standard steps do."""

    signature: Signature
    state: Normalizer
    actions: Normalizer
    relative: tuple[int, ...]
    before: Pipeline


def read_processing(
    folder: Path, config: PolicyConfig, options: Options, action_width: int, *own_steps: str
) -> Processing:
    path, inputs = folder / "config.json", config.input_features
    before = Pipeline(folder / "policy_preprocessor.json", (RENAME, RELATIVE, NORMALIZE, *own_steps))
    after = Pipeline(folder / "policy_postprocessor.json", (UNNORMALIZE, ABSOLUTE))
    before.require(*own_steps)
    listed_state = inputs[STATE].shape[0] if STATE in inputs else config.max_state_dim
    action_dim = config.output_features[ACTION].shape[0]
    state = before.normalizer(NORMALIZE, STATE, "STATE", listed_state, options.statistics)
    actions = after.normalizer(UNNORMALIZE, ACTION, "ACTION", action_dim, options.statistics)
    if len(actions.origin) != action_dim:
        raise LoadError(f"{path} has {action_dim} actions, but the statistics are for {len(actions.origin)}")

    cameras, names = [], config.action_feature_names or ()
    for key, size in read_cameras(inputs, path).items():
        keys = wire_names(key, before)
        unused = key.startswith(EMPTY_CAMERA) and keys == (key,)
        cameras.append(Camera(keys, size, "unused" if unused else "required"))
    signature = Signature(
        tuple(cameras),
        wire_names(STATE, before),
        len(state.origin),
        action_dim,
        (config.chunk_size, action_width),
        read_robot(options.preset) if options.preset else None,
        action_names=names if len(names) == action_dim else (),
    )
    relative = relative_actions(before, after, action_dim, signature.state_dim)
    return Processing(signature, state, actions, relative, before)


def find_mode(modes: Modes, kind: Kind, source: Path) -> str:
    if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        raise LoadError(f"{source}: normalising images by {modes['VISUAL']} is not supported")
    return modes.get(kind, "IDENTITY")


def read_statistics(file: TensorFile, key: str, mode: str) -> tuple[Floats, Floats]:
    wanted = [f"{key}.{statistic}" for statistic in STATISTICS[mode]]
    if not all(tensor in file.shapes for tensor in wanted):
        present = ", ".join(sorted(tensor for tensor in file.shapes if key in tensor)) or "none for that key"
        raise LoadError(f"{file.path} lacks the statistics {' and '.join(wanted)}; it has {present}")
    origin, other = (file.read(tensor, torch.device("cpu"), torch.float32).numpy() for tensor in wanted)
    check_statistics(f"{key} in {file.path}", origin, other, is_range=mode != "MEAN_STD")
    return origin, other


def read_normalizer(file: TensorFile, key: str, mode: str, epsilon: float) -> Normalizer:
    origin, other = read_statistics(file, key, mode)
    source, is_range, eps = f"{key} in {file.path}", mode != "MEAN_STD", np.float32(epsilon)
    spread = other - origin if is_range else other
    normalizer = Normalizer(origin, spread if is_range else spread + eps, spread, centered=is_range)
    return normalizer.holding_constants(source, spread <= eps)


def _choose_set(file: TensorFile, key: str, chosen: str | None) -> str:
    """A checkpoint trained on several robots has `armA.action` and `armB.action` in place of `action`."""
    features = {tensor.rpartition(".")[0] for tensor in file.shapes}
    # A name such as `observation.last.action` is another feature of the same set.
    named = (name for name in features if name.endswith(f".{key}") and not name.startswith("observation."))
    sets = sorted(name.removesuffix(f".{key}") for name in named)
    if chosen in sets:
        return f"{chosen}.{key}"
    if sets and (chosen or key not in features):
        raise LoadError(
            f"{file.path} has statistics of {key} for {', '.join(sets)}: choose with --statistics"
        )
    if chosen and key == ACTION:
        raise LoadError(f"--statistics {chosen}: {file.path} has only one set, without a name")
    return key


def read_cameras(
    features: dict[str, Feature], source: Path, ordered: bool = True
) -> dict[str, tuple[int, int]]:
    """Height and width, in the order in which the model sees them."""
    cameras = {key: feature for key, feature in features.items() if feature.type == "VISUAL"}
    # LeRobot writes "type" first. Where it is not, a tool has sorted the keys, and so the cameras.
    if ordered and len(cameras) > 1 and any(camera.is_reordered for camera in cameras.values()):
        raise LoadError(
            f"{source} was saved again with its keys reordered, which loses the cameras' order. Restore the "
            'file, or list the cameras as in training, each with "type" before "shape"'
        )
    sizes = {}
    for key, camera in cameras.items():
        if len(camera.shape) != 3:
            raise LoadError(f"{source}: the camera {key} has shape {camera.shape}, expected three sizes")
        height, width = camera.shape[1:] if camera.shape[0] == 3 else camera.shape[:2]
        sizes[key] = height, width
    return sizes


def wire_names(key: str, before: Pipeline) -> tuple[str, ...]:
    """The keys that LeRobot's renaming turns into `key`, the robot's own first."""
    renames = before.config(RENAME, Renaming).rename_map
    sources = tuple(source for source, target in ({key: key} | renames).items() if target == key)
    if not sources:
        raise LoadError(f"{before.path} renames {key} to {renames[key]}, and nothing to {key}")
    return tuple(sorted(sources, key=lambda source: source == key))


def relative_actions(
    before: Pipeline,
    after: Pipeline,
    action_dim: int,
    state_dim: int,
    normalize: str = NORMALIZE,
    unnormalize: str = UNNORMALIZE,
) -> tuple[int, ...]:
    config = before.config(RELATIVE, Relative)
    if config.enabled != after.config(ABSOLUTE, Relative).enabled:
        raise LoadError(f"{before.path} and {after.path} disagree on whether actions are relative")
    if not config.enabled:
        return ()
    before.require(RELATIVE, normalize)
    after.require(unnormalize, ABSOLUTE)
    if state_dim < action_dim:
        raise LoadError(
            f"{before.path}: {action_dim} relative actions need as many state values, not {state_dim}"
        )
    excluded = [joint.lower() for joint in config.exclude_joints if joint]
    names = enumerate(config.action_names or ())
    absolute = {index for index, name in names if any(joint in name.lower() for joint in excluded)}
    return tuple(index for index in range(action_dim) if index not in absolute)
