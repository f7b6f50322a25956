"""From an observation to the network's inputs, and from its output to actions in the robot's units."""

import html
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, lru_cache

import ftfy
import numpy as np
import torch

from qi_models.errors import RequestError
from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.network import Kind, Variant, Workload
from qi_models.fastwam.prompts import Encoder, Ids, PromptCache
from qi_models.fastwam.video import VideoPlan
from qi_models.interface import Call, Floats, Observation, Signature
from qi_models.joints import Joints
from qi_models.normalize import Normalizer
from qi_models.sampler import Arrays, Euler, Prefix
from qi_models.units import Units

TEMPLATE = "A video recorded from a robot's point of view executing the following instruction: {task}"
KEY_BUCKETS, KEY_UNIT = (48, 80), 16


@dataclass(frozen=True)
class FastWamProcessor:
    signature: Signature
    mosaic: Mosaic
    sampler: Euler
    video: VideoPlan
    tokenize: Callable[[str], list[int]]
    encoder: Encoder
    state_normalizer: Normalizer
    action_normalizer: Normalizer
    state_limit: float = math.inf
    """Of the normalised state, either side of zero."""
    template: str = TEMPLATE
    repairs_text: bool = False
    max_tokens: int = 128
    tasks: Sequence[str] = ()
    kind: Kind = "base"
    relative: tuple[int, ...] = ()
    trained_delay: int = 0

    @cached_property
    def prompts(self) -> PromptCache:
        return PromptCache(self.encoder, [self.token_ids(task) for task in self.tasks])

    @cached_property
    def key_buckets(self) -> tuple[int, ...]:
        most = KEY_UNIT * math.ceil((1 + self.max_tokens) / KEY_UNIT)
        return (*(size for size in KEY_BUCKETS if size < most), most)

    def workload(self) -> Workload:
        return Workload(self.mosaic, self.key_buckets[-1], self.sampler, self.kind, self.video)

    def samples(self, observation: Observation) -> list[Call]:
        call = self.encode(observation)
        return [call._replace(variant=Variant(keys)) for keys in self.key_buckets]

    def token_ids(self, prompt: str) -> Ids:
        ids = _tokenize(self.tokenize, self.template.replace("{task}", prompt), self.repairs_text)
        if len(ids) > self.max_tokens:
            # Training would cut off the end of the task.
            raise RequestError(
                f"prompt: it makes {len(ids)} tokens, and the model takes at most {self.max_tokens}"
            )
        return ids

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self.token_ids(prompt))

    def learn_prompts(self, prompts: Sequence[str]) -> Future[None] | None:
        return self.prompts.learn([self.token_ids(prompt) for prompt in prompts])

    def encode(self, observation: Observation) -> Call:
        text = self.prompts.rows(self.token_ids(observation.prompt))
        # Training pads with rows of zeros, and attends to them. They are equal, so one stands for all.
        padding = self.max_tokens - len(text)
        log_counts = np.full(self.key_buckets[-1], -np.inf, np.float32)
        log_counts[: 1 + len(text)] = 0
        if padding:
            log_counts[1 + len(text)] = math.log(padding)
        keys = next(size for size in self.key_buckets if size >= 1 + len(text) + bool(padding))

        state = self.state_normalizer.normalize(observation.state).clip(-self.state_limit, self.state_limit)
        arrays = {"text": text, "log_counts": log_counts, "state": state, "noise": observation.noise}
        images = [image for image in observation.images if image is not None]
        frames = [self.mosaic.frame(*each) for each in zip(images, self.mosaic.tiles, strict=True)]
        return Call(Variant(keys), arrays | self.sampler.unguided, frames)

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        actions, grippers = prefix.actions.copy(), list(self.signature.switches)
        actions[:, grippers] = (1 - actions[:, grippers]) / 2
        return self.sampler.continuing(prefix._replace(actions=self.action_normalizer.normalize(actions)))

    def decode(self, output: Floats, observation: Observation) -> Floats:
        """Training's grippers go from 0, closed, to 1. The robot's go from 1, closed, to -1."""
        actions, grippers = self.action_normalizer.restore(output), list(self.signature.switches)
        actions[:, grippers] = 1 - 2 * actions[:, grippers]
        return actions.astype(np.float64)

    def units(self, device: torch.device) -> Units:
        normalizers, grippers = (self.state_normalizer, self.action_normalizer), self.signature.switches
        return Units(device, *normalizers, Joints(), flipped=grippers, state_limit=self.state_limit)


@lru_cache(maxsize=256)
def _tokenize(tokenize: Callable[[str], list[int]], text: str, repairs: bool) -> Ids:
    if repairs:
        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return tuple(tokenize(" ".join(text.split())))
