"""From sensor messages to observations whose parts are fresh, and of one moment."""

import math
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qi_models.errors import LoadError, RequestError
from qi_server.ros.config import Config
from qi_server.ros.joints import Match
from qi_server.ros.messages import stamp_of

FRAMES_KEPT, STATES_KEPT = 8, 256
RGB, BGR = slice(3), slice(2, None, -1)
ENCODINGS = {"rgb8": (3, RGB), "bgr8": (3, BGR), "rgba8": (4, RGB), "bgra8": (4, BGR)}
TRUE_COLOURS = re.compile(r"jpe?g|png|(rgb|bgr)a?8; (jpeg|png) compressed bgr8")
"""image_transport encodes through OpenCV, so only what it turned to BGR first has its true colours."""


class Reading(NamedTuple):
    stamp: float
    value: Any


class Sensors:
    """The methods raise `RequestError` for what is unfit to use."""

    def __init__(self, config: Config, inputs: Mapping[str, Any], state: Sequence[Match]) -> None:
        cameras = {key: facts for key, facts in inputs.items() if len(facts["shape"]) == 3}
        required = {key for key, facts in cameras.items() if not facts["optional"]}
        if not config.cameras or not required <= config.cameras.keys() <= cameras.keys():
            known = (key + " (optional)" * (key not in required) for key in cameras)
            raise LoadError(
                f"images and compressed_images: they have {', '.join(config.cameras) or 'no camera'}; "
                f"the server takes {', '.join(known)}"
            )
        self._config, self._state, self._used = config, state, -math.inf
        self._parts = {key: facts["shape"][0] for key, facts in inputs.items() if key not in cameras}
        self._frames = {key: deque[Reading](maxlen=FRAMES_KEPT) for key in config.cameras}
        # Each joint has its own past, because two arms may publish their halves apart.
        self._joints = [deque[Reading](maxlen=STATES_KEPT) for _ in state]
        self._labels = [*config.cameras.values(), *(f"the joint {joint.name}" for joint in state)]

    def add_frame(self, key: str, message: Any, now: float) -> None:
        frame = _pixels(message) if key in self._config.images else _file(message)
        self._frames[key].append(Reading(self._stamp(message, now), frame))

    def add_joints(self, message: Any, now: float) -> None:
        stamp, places = self._stamp(message, now), {name: place for place, name in enumerate(message.name)}
        if len(places) < len(message.name):
            raise RequestError("a joint is named twice")
        fresh = []
        for joint, past in zip(self._state, self._joints, strict=True):
            if joint.name in places:
                values = getattr(message, joint.quantity)
                value = values[places[joint.name]] if len(values) == len(places) else math.nan
                if not math.isfinite(value := (value - joint.offset) / joint.scale):
                    raise RequestError(f"{joint.name} has no finite {joint.quantity}")
                fresh.append((past, Reading(stamp, value)))
        for past, reading in fresh:
            past.append(reading)

    def observe(self, now: float) -> dict[str, Any] | None:
        """The readings nearest to the slowest sensor's newest. None if that moment was observed before."""
        pasts = [*self._frames.values(), *self._joints]
        newest = [max((reading.stamp for reading in past), default=-math.inf) for past in pasts]
        moment, slowest = min(zip(newest, self._labels, strict=True))
        if now - moment > self._config.max_sensor_age_s:
            raise RequestError(f"{slowest}: nothing has come within max_sensor_age_s")
        if moment <= self._used:
            return None
        stamps, values = zip(*(min(past, key=lambda r: abs(r.stamp - moment)) for past in pasts), strict=True)
        if max(stamps) - min(stamps) > self._config.max_skew_s:
            first, last = (self._labels[stamps.index(end(stamps))] for end in (min, max))
            raise RequestError(f"{first} and {last} have no stamps within max_skew_s of each other")
        self._used = moment
        parts = np.split(np.array(values[len(self._frames) :]), np.cumsum([*self._parts.values()])[:-1])
        return dict(zip(self._frames, values, strict=False)) | dict(zip(self._parts, parts, strict=True))

    def _stamp(self, message: Any, now: float) -> float:
        stamp, config = stamp_of(message), self._config
        if not -config.max_skew_s <= now - stamp <= config.max_sensor_age_s:
            side = "is older than max_sensor_age_s" if stamp < now else "lies in the future"
            raise RequestError(f"its stamp {side}, by this machine's clock")
        return stamp


def _pixels(image: Any) -> Any:
    if image.encoding not in ENCODINGS:
        raise RequestError(f"got the encoding {image.encoding!r:.40}, expected {', '.join(ENCODINGS)}")
    channels, rgb = ENCODINGS[image.encoding]
    height, width, step = image.height, image.width, image.step
    if not height or not 0 < width * channels <= step or len(image.data) != height * step:
        raise RequestError(f"{len(image.data)} bytes do not make {width}x{height} with a step of {step}")
    rows = np.frombuffer(image.data, np.uint8).reshape(height, step)
    pixels = rows[:, : width * channels].reshape(height, width, channels)[..., rgb]
    # numpy reorders three planes several times as fast as many triples, and the server takes either.
    return pixels if image.encoding == "rgb8" else pixels.transpose(2, 0, 1)


def _file(image: Any) -> bytes:
    if not TRUE_COLOURS.fullmatch(image.format):
        raise RequestError(f"got the format {image.format!r:.60}, expected a colour JPEG or PNG")
    return image.data
