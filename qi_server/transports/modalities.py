"""GR00T's observations and actions: batches of named videos and groups of joints, nested or flat."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Floats
from qi_server.fields import describe
from qi_server.observation import read_text
from qi_server.policy import Policy
from qi_server.settings import ServerSettings
from qi_server.transports.naming import Naming, short_name

MAX_BATCH = 64
MODALITIES = ("video", "state", "language")
EARLIER = re.compile(r"_minus([0-9]+)$")
"""In the name of a camera that is another's frame of so many ticks ago."""


class Batch(NamedTuple):
    videos: dict[str, Any]
    states: dict[str, Any]
    texts: dict[str, Any]
    size: int
    has_batch_axis: bool
    is_nested: bool
    has_options: bool
    """From N1.6 on, and then the reply is a pair."""


class Modalities:
    def __init__(self, policy: Policy, settings: ServerSettings) -> None:
        metadata, reader = policy.metadata, policy.reader
        self._naming, self._horizon = Naming(reader), metadata["horizon"]
        cameras = [short_name(key) for key in metadata["inputs"] if key in reader.camera_keys]
        self._videos = [name for name in cameras if not EARLIER.search(name)]
        self._ticks = sorted({0, *(-int(ago) for name in cameras for ago in EARLIER.findall(name))})
        self._gripper = metadata.get("libero_gripper")
        parts = {short_name(names[0]): size for names, size in reader.layout.state.items()}

        def groups(setting: str, default: dict[str, int], total: int) -> dict[str, int]:
            sizes = getattr(settings, setting) or metadata.get(setting) or default
            if sum(sizes.values()) != total:
                raise LoadError(
                    f"{setting} add up to {sum(sizes.values())} values, and the model has {total}"
                )
            return sizes

        self._states = groups("state_groups", parts, reader.signature.state_dim)
        self._actions = groups("action_groups", {"action": metadata["action_dim"]}, metadata["action_dim"])

    def config(self) -> dict[str, Any]:
        """Each is marked as both N1.6 and N1.7 look for."""
        keys = {"video": self._videos, "state": self._states, "action": self._actions, "language": ["task"]}
        ticks = {"video": self._ticks, "action": list(range(self._horizon))}
        return {
            modality: {
                "__ModalityConfig_class__": True,
                "__ModalityConfig__": True,
                "as_json": {
                    "delta_indices": ticks.get(modality, [0]),
                    "modality_keys": list(names),
                },
            }
            for modality, names in keys.items()
        }

    def read(self, data: Any) -> Batch:
        has_options = isinstance(data, dict) and "observation" in data
        observation = _require_map("the observation", data["observation"] if has_options else data)
        if is_nested := "video" in observation:
            videos, states, texts = (_require_map(name, observation.get(name, {})) for name in MODALITIES)
        else:
            videos, states, texts = (
                _under(prefix, observation) for prefix in ("video.", "state.", "annotation.")
            )
            texts |= {"task": observation["task"]} if "task" in observation else {}
        shape: Any = getattr(next(iter(videos.values()), None), "shape", ())
        if len(shape) not in (4, 5):
            raise RequestError("video: expected arrays of [batch, time, height, width, 3]", "missing_input")
        size = shape[0] if len(shape) == 5 else 1
        if not 0 < size <= MAX_BATCH:
            raise RequestError(f"video: got a batch of {size}, and the limit is {MAX_BATCH}", "too_large")
        return Batch(videos, states, texts, size, len(shape) == 5, is_nested, has_options)

    def observation(self, batch: Batch, row: int) -> dict[str, Any]:
        def over_time(key: str, array: Any, axes: int, lengths: set[int]) -> Any:
            leads = [[batch.size, length][not batch.has_batch_axis :] for length in sorted(lengths)]
            if not isinstance(array, np.ndarray) or list(array.shape[:-axes]) not in leads:
                expected = " or ".join(map(str, leads))
                raise RequestError(
                    f"{key:.80}: got {describe(array)}, expected {expected} and {axes} more axes"
                )
            return array[row] if batch.has_batch_axis else array

        if missing := [name for name in self._states if name not in batch.states]:
            groups = ", ".join(self._states)
            raise RequestError(f"state.{missing[0]}: missing; the state_groups are {groups}", "missing_input")
        frames = []
        for name, video in batch.videos.items():
            pictures = over_time(key := f"video.{name}", video, 3, {1, len(self._ticks)})
            for tick, picture in zip(self._ticks[-len(pictures) :], pictures, strict=True):
                frames.append((f"{key}_minus{-tick}" if tick else key, picture))
        parts = [(f"state.{name}", batch.states[name], size) for name, size in self._states.items()]
        state = [(key, over_time(key, value, 1, {1})[0], size) for key, value, size in parts]
        fields = self._naming.cameras(frames) | self._naming.state(state)
        prompts = {_text(key, texts, batch.size, row) for key, texts in batch.texts.items()} - {""}
        if len(prompts) > 1:
            raise RequestError("language: several texts came, and they differ")
        return fields | {"prompt": next(iter(prompts), None)}

    def actions(self, batch: Batch, chunks: Floats) -> dict[str, Floats]:
        if self._gripper is not None:  # GR00T's LIBERO client itself turns [0, 1] into the robot's sign.
            chunks[..., self._gripper] = (1 - chunks[..., self._gripper]) / 2
        actions, rest = {}, chunks if batch.has_batch_axis else chunks[0]
        for name, size in self._actions.items():
            actions[name if batch.is_nested else f"action.{name}"], rest = rest[..., :size], rest[..., size:]
        return actions


def _require_map(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise RequestError(f"{key}: got {describe(value)}, expected a map with text keys", "malformed")
    return value


def _under(prefix: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}


def _text(key: str, texts: Any, size: int, row: int) -> str:
    """One for each row, alone or in a list of its own."""
    if isinstance(texts, np.ndarray) and texts.dtype.kind == "U" and texts.size == size:
        return read_text(key, texts.reshape(-1)[row : row + 1].reshape(()))
    rows = [texts] if isinstance(texts, str) else texts
    if isinstance(rows, list) and len(rows) == size:
        match rows[row]:
            case str(text) | [str(text)]:
                return text
    raise RequestError(f"{key:.80}: got {describe(texts)}, expected a text for each of {size} rows")
