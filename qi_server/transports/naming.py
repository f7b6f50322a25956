"""From the names by which LeRobot's and GR00T's clients know cameras and joints to the model's keys."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qi_models.errors import RequestError
from qi_server.fields import read_numbers
from qi_server.observation import ObservationReader


def short_name(key: str) -> str:
    """`top` for `observation.images.top`, `images/top` and `video.top`."""
    return re.split(r"[./]", key)[-1]


class Naming:
    def __init__(self, reader: ObservationReader) -> None:
        layout = reader.layout
        self._keys, self._state = reader.camera_keys, {names[0]: size for names, size in layout.state.items()}
        cameras = [*(camera.names for camera in layout.cameras), *((key,) for key in layout.spare_cameras)]
        found = {(short_name(name), names[0]) for names in cameras for name in names}
        counts = Counter(name for name, _ in found)
        self._by_short_name = {name: key for name, key in found if counts[name] == 1}

    def cameras(self, frames: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """A name that the model does not know stays, for the usual checks to find."""
        fields = {}
        for name, frame in frames:
            key = name if name in self._keys else self._by_short_name.get(short_name(name), name)
            if key in fields:
                raise RequestError(f"{key:.80}: two cameras came for it")
            fields[key] = frame
        return fields

    def state(self, parts: Sequence[tuple[str, Any, int]]) -> dict[str, Any]:
        """Takes each part's name, value and length, in the order of the model's state."""
        state = np.concatenate([read_numbers(name, value, (size,)) for name, value, size in parts])
        fields = {}
        for key, size in self._state.items():
            fields[key], state = state[:size], state[size:]
        return fields
