"""From an observation to the network's inputs, and from its output to joint positions. Nothing is scaled."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qi_models.cosmos3.clip import Clip
from qi_models.cosmos3.network import MAX_TOKENS, Variant
from qi_models.cosmos3.picture import make_picture
from qi_models.cosmos3.prompt import Format, write_prompt
from qi_models.guidance import Guidance
from qi_models.interface import Call, Floats, Observation, Signature
from qi_models.sampler import Arrays, Prefix
from qi_models.tokenizer import check_ids
from qi_models.unipc import UniPC


@dataclass(frozen=True)
class Cosmos3Processor:
    signature: Signature
    clip: Clip
    sampler: UniPC
    guidance: Guidance
    tokenize: Callable[[str], list[int]]
    vocabulary: int
    format: Format
    relative: tuple[int, ...] = ()
    trained_delay: int = 0

    def samples(self, observation: Observation) -> list[Call]:
        return [self.encode(observation)]

    def token_ids(self, task: str) -> list[int]:
        return self.tokenize(write_prompt(task, self.clip, self.format))

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self.token_ids(prompt))

    def encode(self, observation: Observation) -> Call:
        prompts = np.zeros((self.guidance.branches, 1 + MAX_TOKENS), np.int32)
        for row, task in zip(prompts, (observation.prompt, ""), strict=False):
            check_ids(ids := self.token_ids(task), MAX_TOKENS, self.vocabulary)
            row[: 1 + len(ids)] = [len(ids), *ids]
        noise = observation.noise.astype(np.float32)
        arrays = {
            "picture": make_picture(
                [each for each in observation.images if each is not None], self.clip.picture
            ),
            "state": _flip_gripper(observation.state),
            "prompts": prompts,
            "noise": noise,
            # The actions' noise picks the future's, so that it alone makes a call repeatable.
            "noise_start": np.array([zlib.crc32(noise.tobytes()) % math.prod(self.clip.future_latents)]),
        }
        return Call(Variant(), arrays | self.sampler.unguided, ())

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        return self.sampler.continuing(prefix._replace(actions=_flip_gripper(prefix.actions)))

    def decode(self, output: Floats, observation: Observation) -> Floats:
        return _flip_gripper(output)


def _flip_gripper(joints: Floats) -> Floats:
    """The robot's is 0 when it is open, and the model's is 1."""
    flipped = joints.astype(np.float64)
    flipped[..., -1] = 1 - flipped[..., -1]
    return flipped
