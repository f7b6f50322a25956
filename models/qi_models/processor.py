"""From an observation to a network's inputs, and from its output to actions in the robot's units.

It serves every model that reads square frames, then a prompt, and draws a chunk by flow matching.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from qi_kernels.frames import Canvas, Frame
from qi_models.errors import LoadError
from qi_models.interface import Call, Floats, Image, Observation, Options, Signature
from qi_models.joints import Joints
from qi_models.normalize import Normalizer
from qi_models.resize import as_pixels, letterbox, pillow_bilinear, torch_bilinear
from qi_models.sampler import Arrays, Euler, Prefix, reused_steps
from qi_models.tokenizer import Tokenizer, check_ids, check_size
from qi_models.units import Units

TOKEN_BUCKETS = (16, 32, 48, 64, 96, 128, 160)
USUAL_TASK = "put the cup on the plate"

PromptFormat = Callable[[Tokenizer, str, Floats], list[int]]
"""From a task and a normalised state to token ids."""


class Capacity(NamedTuple):
    """What the network's tensors allow."""

    vocabulary: int
    image_tokens: int
    action_width: int
    state_width: int
    reads_state: bool
    """Otherwise the state is in the prompt, if anywhere, and may be of any length."""


class Variant(NamedTuple):
    """Absent cameras and padding cost nothing: positions count only real tokens, so they can be left out."""

    views: int
    tokens: int


@dataclass(frozen=True)
class Workload:
    canvas: Canvas
    largest: Variant
    sampler: Euler
    periods: tuple[float, float]
    state_width: int

    @property
    def buffers(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """But for the sampler's."""
        return {
            "tokens": ((1, self.largest.tokens), torch.int32),
            "prefix_length": ((1,), torch.int32),
            "state": ((1, 1, self.state_width), torch.float32),
        }


@dataclass(frozen=True)
class FlowProcessor:
    capacity: Capacity
    signature: Signature
    canvas: Canvas
    tokenizer: Tokenizer
    prompt_format: PromptFormat
    max_tokens: int
    state_normalizer: Normalizer
    action_normalizer: Normalizer
    relative: tuple[int, ...] = ()
    """The actions that are offsets from the state."""
    joints: Joints = field(default_factory=Joints)
    steps: int = 10
    reused: tuple[int, ...] = ()
    periods: tuple[float, float] = (0.004, 4.0)
    trained_delay: int = 0
    centered: bool = True
    """Otherwise a frame's padding goes to its top and left."""

    @cached_property
    def sampler(self) -> Euler:
        return Euler(
            self.steps, self.signature.noise_shape, clamps=self.trained_delay > 0, reused=self.reused
        )

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        return (*(size for size in TOKEN_BUCKETS if size < self.max_tokens), self.max_tokens)

    def configured(self, options: Options) -> "FlowProcessor":
        """Checked against the network, and with the user's choices."""
        capacity, signature = self.capacity, self.signature.with_optional(options.optional_cameras)
        if signature.action_dim > capacity.action_width or (
            capacity.reads_state and signature.state_dim > capacity.state_width
        ):
            raise LoadError(
                f"{signature.state_dim} state values and {signature.action_dim} actions do not fit "
                f"the model's widths of {capacity.state_width} and {capacity.action_width}"
            )
        check_size(self.tokenizer, capacity.vocabulary)
        signature = replace(
            signature,
            state_range=self.joints.state_range(self.state_normalizer.usual),
            action_range=self.action_normalizer.usual,
        )
        steps = options.steps or self.steps
        return replace(self, signature=signature, steps=steps, reused=reused_steps(options.dit_cache, steps))

    def workload(self) -> Workload:
        largest = Variant(len(self.signature.cameras), self.max_tokens)
        return Workload(self.canvas, largest, self.sampler, self.periods, self.capacity.state_width)

    def samples(self, observation: Observation) -> list[Call]:
        call, presences = self.encode(observation), [camera.presence for camera in self.signature.cameras]
        usual = self.count_tokens(USUAL_TASK, observation.state)
        views = sorted(
            range(max(1, presences.count("required")), len(presences) + 1),
            key=lambda n: abs(n - len(call.frames)),
        )
        buckets = sorted(self.token_buckets, key=lambda size: (size < usual, abs(size - usual)))
        return [
            Call(
                Variant(count, size),
                {**call.arrays, "prefix_length": np.array([count * self.capacity.image_tokens + size])},
                [call.frames[0]] * count,
            )
            for count, size in product(views, buckets)
        ]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self.prompt_format(self.tokenizer, prompt, self._normalize(state)))

    def encode(self, observation: Observation) -> Call:
        state = self._normalize(observation.state)
        ids = self.prompt_format(self.tokenizer, observation.prompt, state)
        check_ids(ids, self.max_tokens, self.capacity.vocabulary)
        frames = [self._frame(image) for image in observation.images if image is not None]
        arrays = {
            "tokens": np.array(ids),
            "prefix_length": np.array([len(frames) * self.capacity.image_tokens + len(ids)]),
            "state": state[: self.capacity.state_width],
            "noise": observation.noise,
            **self.sampler.unguided,
        }
        bucket = self.token_buckets[bisect_left(self.token_buckets, len(ids))]
        return Call(Variant(len(frames), bucket), arrays, frames)

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        """Undoes `decode` under the new state, which re-anchors relative actions."""
        actions = self.joints.from_robot(prefix.actions)
        if self.relative:
            actions = actions - self._anchor(observation.state)
        return self.sampler.continuing(prefix._replace(actions=self.action_normalizer.normalize(actions)))

    def decode(self, output: Floats, observation: Observation) -> Floats:
        actions = self.action_normalizer.restore(output[:, : self.signature.action_dim])
        if self.relative:
            actions = actions + self._anchor(observation.state)
        return self.joints.to_robot(actions.astype(np.float64, copy=False))

    def units(self, device: torch.device) -> Units:
        ends = (np.full(self.signature.state_dim, end) for end in (-1.0, 1.0))
        low, high = (self.prompt_format(self.tokenizer, USUAL_TASK, state) for state in ends)
        normalizers = self.state_normalizer, self.action_normalizer
        return Units(device, *normalizers, self.joints, self.relative, spells_state=low != high)

    def _anchor(self, state: Floats) -> Floats:
        """What each action is an offset from."""
        pose, anchor = self.joints.to_model(state).tolist(), [0.0] * self.signature.action_dim
        for joint in self.relative:
            anchor[joint] = pose[joint]
        return np.array(anchor)

    def _normalize(self, state: Floats) -> Floats:
        return self.state_normalizer.normalize(self.joints.to_model(state))

    def _frame(self, image: Image) -> Frame:
        image = as_pixels(image, self.canvas.quantized)
        filter = pillow_bilinear if self.canvas.quantized else torch_bilinear
        return Frame(
            image, letterbox(image.shape[0], image.shape[1], self.canvas.side, filter, self.centered)
        )
