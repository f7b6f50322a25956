"""From an observation to the network's inputs, and from its output to actions in the robot's units."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np

from qi_kernels.frames import Canvas, Frame
from qi_models.errors import RequestError
from qi_models.interface import Call, Floats, Image, Observation, Signature
from qi_models.normalize import Normalizer
from qi_models.pi.joints import Joints
from qi_models.pi.network import Variant, Workload
from qi_models.pi.prompt import PromptFormat
from qi_models.pi.tensors import Sizes
from qi_models.resize import letterbox, pillow_bilinear, torch_bilinear
from qi_models.sampler import Arrays, Euler, Prefix
from qi_models.tokenizer import Tokenizer

TOKEN_BUCKETS = (16, 32, 48, 64, 96, 128, 160)
USUAL_TASK = "put the cup on the plate"


@dataclass(frozen=True)
class PiProcessor:
    sizes: Sizes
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

    def workload(self) -> Workload:
        largest = Variant(len(self.signature.cameras), self.max_tokens)
        return Workload(self.canvas, largest, self.sampler, self.periods)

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
                {**call.arrays, "prefix_length": np.array([count * self.canvas.patches + size])},
                [call.frames[0]] * count,
            )
            for count, size in product(views, buckets)
        ]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self.prompt_format(self.tokenizer, prompt, self._normalize(state)))

    def encode(self, observation: Observation) -> Call:
        state = self._normalize(observation.state)
        ids = self.prompt_format(self.tokenizer, observation.prompt, state)
        if len(ids) > self.max_tokens:
            # Training would cut off the tail, which holds the end of the task or the state.
            raise RequestError(
                f"prompt: it makes {len(ids)} tokens, and the model takes at most {self.max_tokens}"
            )
        if max(ids) >= self.sizes.vocabulary:
            raise RequestError(
                f"prompt: it has token {max(ids)}, and the model knows {self.sizes.vocabulary} tokens"
            )

        frames = [self._frame(image) for image in observation.images if image is not None]
        arrays = {
            "tokens": np.array(ids),
            "prefix_length": np.array([len(frames) * self.canvas.patches + len(ids)]),
            "state": state[: self.sizes.state_width],  # Only pi0.5 may have more, and it reads the prompt's.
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

    def _anchor(self, state: Floats) -> Floats:
        """What each action is an offset from."""
        pose, anchor = self.joints.to_model(state).tolist(), [0.0] * self.signature.action_dim
        for joint in self.relative:
            anchor[joint] = pose[joint]
        return np.array(anchor)

    def _normalize(self, state: Floats) -> Floats:
        return self.state_normalizer.normalize(self.joints.to_model(state))

    def _frame(self, image: Image) -> Frame:
        if image.dtype.kind == "f":
            image = (
                (255 * image).astype(np.uint8)
                if self.canvas.quantized
                else image.astype(np.float32, copy=False)
            )
        filter = pillow_bilinear if self.canvas.quantized else torch_bilinear
        return Frame(
            image, letterbox(image.shape[0], image.shape[1], self.canvas.side, filter, self.centered)
        )
