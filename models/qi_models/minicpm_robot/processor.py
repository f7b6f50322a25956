"""From an observation to the network's inputs, and back. The model works in the robot's own units."""

from dataclasses import dataclass

import numpy as np

from qi_kernels.frames import Frame
from qi_models.interface import Call, Floats, Image, Observation, Signature
from qi_models.minicpm_robot.chat import Chat
from qi_models.minicpm_robot.tensors import Sizes
from qi_models.processor import Variant
from qi_models.resize import as_bytes, pillow_bicubic, stretch
from qi_models.sampler import Arrays, Euler, Prefix


@dataclass(frozen=True)
class MiniCpmProcessor:
    signature: Signature
    sizes: Sizes
    chat: Chat
    channels: list[int]
    """Where the robot's values lie among the model's. The others are zero."""
    sampler: Euler
    relative: tuple[int, ...] = ()
    trained_delay: int = 0

    def samples(self, observation: Observation) -> list[Call]:
        call = self.encode(observation)
        return [
            Call(
                Variant(self.chat.views, size),
                {**call.arrays, "prefix_length": np.array([size])},
                call.frames,
            )
            for size in sorted(self.chat.lengths, key=lambda size: size < call.variant[-1])
        ]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self.chat.tokenizer.encode(prompt))

    def encode(self, observation: Observation) -> Call:
        ids = self.chat.encode(observation.prompt)
        arrays = {
            "tokens": np.array(ids),
            "prefix_length": np.array([len(ids)]),
            "state": self._spread(observation.state, self.sizes.config.state_dim),
            "noise": observation.noise,
            **self.sampler.unguided,
        }
        frames = [self._frame(image) for image in observation.images if image is not None]
        return Call(Variant(len(frames), next(n for n in self.chat.lengths if n >= len(ids))), arrays, frames)

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        actions = self._spread(prefix.actions, self.sizes.config.action_dim)
        return self.sampler.continuing(prefix._replace(actions=actions))

    def decode(self, output: Floats, observation: Observation) -> Floats:
        return output[:, self.channels[: self.signature.action_dim]].astype(np.float64, order="C")

    def _spread(self, values: Floats, width: int) -> Floats:
        spread = np.zeros((*values.shape[:-1], width))
        spread[..., self.channels[: values.shape[-1]]] = values
        return spread

    def _frame(self, image: Image) -> Frame:
        size, side = (image.shape[0], image.shape[1]), self.sizes.side
        return Frame(as_bytes(image), stretch(size, (side, side), side, pillow_bicubic))
