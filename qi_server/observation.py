"""Checks an observation, whichever way it came. Nothing unchecked reaches a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qi_models.errors import RequestError
from qi_models.interface import Floats, Image, Observation, Signature
from qi_server.fields import describe, read_count, read_numbers
from qi_server.images import read_image
from qi_server.noise import Noise
from qi_server.robots import find_layout
from qi_server.wire import PROMPT_KEYS

MAX_PROMPT_CHARACTERS = 4096
MAX_KEY_CHARACTERS = 256
LIGHT_BYTES = 3 * 10**6
"""Three frames of 640x480."""


class ObservationReader:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.layout = signature, find_layout(signature)
        self.noise = Noise()
        self.camera_keys = {name for camera in self.layout.cameras for name in camera.names} | {
            *self.layout.spare_cameras
        }

    def inputs(self) -> dict[str, dict[str, Any]]:
        cameras = {
            camera.names[0]: {
                "shape": [*camera.size, 3],
                "dtype": "uint8",
                "optional": camera.presence == "optional",
            }
            for camera in self.layout.cameras
            if camera.presence != "unused"
        }
        state = self.layout.state.items()
        return cameras | {
            names[0]: {"shape": [size], "dtype": "float32", "optional": False} for names, size in state
        }

    def read(self, message: Any, noise: Noise | None = None) -> Observation:
        if not isinstance(message, (dict, Mapping)):
            raise RequestError(f"the observation: got {describe(message)}, expected a map", "malformed")
        fields = _flatten(message)
        parts = [read_numbers(*_require(fields, names), (size,)) for names, size in self.layout.state.items()]
        return Observation(
            self._images(fields),
            np.concatenate(parts) if len(parts) > 1 else parts[0],
            self._prompt(fields),
            self._draw_noise(fields, noise or self.noise),
        )

    def _images(self, fields: dict[str, Any]) -> list[Image | None]:
        images: list[Image | None] = []
        any_came = False
        for camera in self.layout.cameras:
            if camera.presence == "required" or not fields.keys().isdisjoint(camera.names):
                images.append(read_image(*_require(fields, camera.names)))
                any_came = True
                continue
            images.append(None)
            # A misspelt key must not pass for an absent camera.
            for key, value in fields.items() if camera.presence == "optional" else ():
                if key not in self.camera_keys and _looks_like_image(value):
                    raise RequestError(
                        f"{key:.80}: the model has no such camera, and {camera.names[0]} is absent"
                    )
        if not any_came:
            raise RequestError(
                f"no camera came; expected {self.layout.cameras[0].names[0]} or another", "missing_input"
            )
        return images

    def _prompt(self, fields: dict[str, Any]) -> str:
        if self.signature.default_prompt and fields.keys().isdisjoint(PROMPT_KEYS):
            return self.signature.default_prompt
        texts = {read_text(key, fields[key]) for key in PROMPT_KEYS if key in fields}
        if len(texts) > 1:
            raise RequestError("prompt and task: both came, and they differ")
        return texts.pop() if texts else _require(fields, PROMPT_KEYS)[1]

    def _draw_noise(self, fields: dict[str, Any], source: Noise) -> Floats:
        if "noise" in fields or "seed" in fields:
            key, value = _require(fields, ("noise", "seed"))
            if key == "noise":
                return read_numbers(key, value, self.signature.noise_shape)
            source = Noise(read_count(key, value))
        elif self.signature.fixed_noise is not None:
            return self.signature.fixed_noise
        return source.draw(self.signature.noise_shape)


def is_light(message: Any) -> bool:
    """Whether it takes under a millisecond or so to read: it has no JPEG, PNG or large frames."""
    size = 0
    for key, value in message.items() if isinstance(message, dict) else ():
        for item in value.values() if isinstance(value, dict) else (value,):
            if isinstance(item, np.ndarray):
                size += item.nbytes
            elif isinstance(item, bytes) and key not in PROMPT_KEYS:
                return False
    return size <= LIGHT_BYTES


def _flatten(message: Mapping[Any, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in message.items():
        if not isinstance(key, str) or len(key) > MAX_KEY_CHARACTERS:
            raise RequestError(
                f"the observation: got {describe(key)} as a key, "
                f"expected text of at most {MAX_KEY_CHARACTERS} characters",
                "malformed",
            )
        if not isinstance(value, (np.ndarray, str)) and isinstance(value, Mapping):
            if "__ndarray__" in value:
                raise RequestError(f"{key}: got an array with str keys, expected bin keys", "malformed")
            entries = [(f"{key}/{inner}", item) for inner, item in value.items()]
        else:
            entries = [(key, value)]
        for name, item in entries:
            if item is None:
                continue
            if name in fields:
                raise RequestError(f"{name:.80}: it came twice, nested and with a slash")
            fields[name] = item
    return fields


def _require(fields: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    if len(names) == 1 and names[0] in fields:
        return names[0], fields[names[0]]
    present = [name for name in names if name in fields]
    if not present:
        keys = ", ".join(f"{key:.80}" for key in list(fields)[:20]) or "nothing"
        raise RequestError(f"{' or '.join(names)}: missing; the observation has {keys}", "missing_input")
    if len(present) > 1:
        raise RequestError(f"{' and '.join(present)}: both came, expected one")
    return present[0], fields[present[0]]


def read_text(key: str, value: Any) -> str:
    try:
        if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "US":
            # Not `item()`, which does not check that the characters exist.
            data = value.astype(value.dtype.newbyteorder("<")).tobytes()
            value = data.decode("utf-32-le" if value.dtype.kind == "U" else "utf-8").rstrip("\0")
        if not isinstance(value, (str, bytes)):
            raise RequestError(f"{key}: got {describe(value)}, expected text")
        if len(value) > MAX_PROMPT_CHARACTERS:
            raise RequestError(
                f"{key}: got {len(value)} characters, and the limit is {MAX_PROMPT_CHARACTERS}", "too_large"
            )
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError:
        raise RequestError(f"{key}: got text that is not valid UTF-8") from None


def _looks_like_image(value: Any) -> bool:
    return (
        np.ndim(value) == 3
        if hasattr(value, "ndim")
        else isinstance(value, bytes) and value.startswith((b"\xff\xd8\xff", b"\x89PNG"))
    )
