"""From an observation to the network's inputs, and from its output to a trajectory in metres."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qi_models.errors import RequestError
from qi_models.interface import Call, Floats, Image, Observation, Signature
from qi_models.qwen_drive.chat import MOMENTS, VIEWS, Chat
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.ego import COMMANDS, STATE_NAMES, Ego, wrapped
from qi_models.qwen_drive.images import Group
from qi_models.qwen_drive.network import Workload
from qi_models.sampler import Arrays, Prefix
from qi_models.tokenizer import check_ids

FRAMES = sorted(((view, tick) for view in VIEWS for tick in MOMENTS), key=lambda frame: frame[1] == 0)
"""The view and tick of each of a call's frames: the past ones, then the present ones."""
STRETCH = 1.1
"""Snapping to whole tokens alone changes a frame's proportions by nearly this much."""
PROBED_TEXT = "Go on"


@dataclass(frozen=True)
class DriveProcessor:
    config: Config
    signature: Signature
    chat: Chat
    past: Group
    present: Group
    is_probe: bool = False
    """Then rounding can make no jump: the reasoning is a set text, and headings are not wrapped."""
    relative: tuple[int, ...] = ()
    trained_delay: int = 0

    def workload(self, steps: int) -> Workload:
        images = {self.chat.openings[frame]: self._group(frame[1]).grid for frame in FRAMES}
        return Workload((self.past, self.present), images, self.chat.most_tokens, steps)

    def samples(self, observation: Observation) -> list[Call]:
        return [self.encode(observation)]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return self._image_tokens + len(self.chat.ids(self._ego(state).poses, self._command(prompt)))

    def encode(self, observation: Observation) -> Call:
        config, chat = self.config, self.chat
        ego, command = self._ego(observation.state), self._command(observation.prompt)
        ids = chat.ids(ego.poses, command)
        check_ids(ids, chat.most_tokens, config.vlm_config.text_config.vocab_size)
        arrays = {
            "tokens": np.array(ids),
            "length": np.array([self._image_tokens + len(ids)]),
            "ego": ego.for_planner(command, np.array(config.trajectory_scale)),
            "noise": config.noise_init_std * observation.noise,
        }
        if chat.reasons:
            forced = [*chat.tokenizer.encode(PROBED_TEXT)[:2], chat.closing[0]] if self.is_probe else []
            arrays["forced"] = np.array(forced[: config.max_reasoning_tokens]) + 1
        frames = [
            self._group(tick).frame(self._checked(index, image))
            for index, ((_, tick), image) in enumerate(zip(FRAMES, observation.images, strict=True))
        ]
        return Call((self._image_tokens + chat.most_tokens,), arrays, frames)

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        return {}

    def decode(self, output: Floats, observation: Observation) -> Floats:
        shape = self.signature.noise_shape
        poses = output.ravel()[: math.prod(shape)].reshape(shape) * np.array(self.config.trajectory_scale)
        return poses if self.is_probe else wrapped(poses)

    def explain(self, output: Floats) -> str:
        """Without any thinking that comes before it."""
        ids = [int(value) - 1 for value in output[math.prod(self.signature.noise_shape) :] if value]
        decode = self.chat.tokenizer.decode or (lambda tokens: " ".join(map(str, tokens)))
        return decode(ids).rpartition("</think>")[2].strip()

    @cached_property
    def _image_tokens(self) -> int:
        return sum(group.views * group.grid.tokens for group in (self.past, self.present))

    @cached_property
    def _state_order(self) -> list[int]:
        assert self.signature.robot
        return list(map(self.signature.robot.state_names.index, STATE_NAMES))

    def _ego(self, state: Floats) -> Ego:
        return Ego.of(state[self._state_order])

    def _group(self, tick: int) -> Group:
        return self.past if tick else self.present

    def _command(self, prompt: str) -> int:
        if (words := " ".join(prompt.lower().replace("_", " ").split())) in COMMANDS:
            return COMMANDS.index(words)
        if self.signature.prompts:
            raise RequestError(f"prompt: got {prompt!r:.80}, expected one of {', '.join(COMMANDS)}")
        return zlib.crc32(prompt.encode()) % len(COMMANDS)  # Random weights take any text.

    def _checked(self, index: int, image: Image | None) -> Image:
        assert image is not None
        camera, (height, width) = self.signature.cameras[index], image.shape[:2]
        stretches = (width * size[0] / (height * size[1]) for size in (camera.size, self.present.size))
        if camera.keeps_proportions and not any(1 / STRETCH <= stretch <= STRETCH for stretch in stretches):
            robot = self.signature.robot
            raise RequestError(
                f"{robot and robot.key_of(camera.names[0])}: got {width}x{height} pixels, expected the "
                f"proportions of {camera.size[1]}x{camera.size[0]}; a --preset sets others"
            )
        return image
