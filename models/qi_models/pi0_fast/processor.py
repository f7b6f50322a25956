"""pi0-FAST's inputs and units are those of pi0.5. Between them lie tokens, in place of a flow."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qi_models.interface import Call, Camera, Floats, Observation, Signature
from qi_models.normalize import USUAL_DEVIATIONS
from qi_models.pi0_fast.code import Code
from qi_models.pi0_fast.network import LOGITS
from qi_models.processor import FlowProcessor
from qi_models.sampler import Arrays, Prefix

PROBED_TOKENS = 4
BLACK = Camera(("black_view",), (8, 8), "unused")
"""openpi shows pi0-FAST a black frame where pi0 has none."""


@dataclass(frozen=True)
class FastProcessor:
    inner: FlowProcessor
    code: Code
    limit: int
    trained_delay: int = 0

    @cached_property
    def signature(self) -> Signature:
        """Nothing is drawn, so the noise of a call has no effect."""
        signature = self.inner.signature
        return replace(signature, noise_shape=(signature.horizon, signature.action_dim))

    @property
    def relative(self) -> tuple[int, ...]:
        return self.inner.relative

    @property
    def forced(self) -> list[int]:
        return []

    def samples(self, observation: Observation) -> list[Call]:
        least = sum(c.presence == "required" or c == BLACK for c in self.signature.cameras)
        calls = self.inner.samples(self._with_black(observation))
        return [self._for_tokens(call) for call in calls if len(call.frames) >= least]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return self.inner.count_tokens(prompt, state)

    def encode(self, observation: Observation) -> Call:
        return self._for_tokens(self.inner.encode(self._with_black(observation)))

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        return {}

    def decode(self, output: Floats, observation: Observation) -> Floats:
        if not np.isfinite(output).all():
            return np.full(self.signature.noise_shape, np.nan)
        tokens, logits = output[: self.limit, 0].astype(int).tolist(), output[: self.limit, 1:]
        return self.inner.decode(self.code.decode(tokens, logits, self.signature.noise_shape), observation)

    def _with_black(self, observation: Observation) -> Observation:
        pairs = zip(self.signature.cameras, observation.images, strict=True)
        black = np.zeros((*BLACK.size, 3), np.uint8)
        return observation._replace(images=[black if camera == BLACK else image for camera, image in pairs])

    def _for_tokens(self, call: Call) -> Call:
        arrays = {name: call.arrays[name] for name in ("tokens", "prefix_length", "state")}
        return call._replace(
            arrays=arrays | {"limit": np.array([self.limit]), "forced": np.array(self.forced) + 1}
        )


class Probe(FastProcessor):
    """Feeds the model set tokens, and gives some of its logits as actions, scaled to about [-1, 1]."""

    @cached_property
    def signature(self) -> Signature:
        names = tuple(f"logit{index}" for index in range(LOGITS))
        return replace(
            self.inner.signature,
            noise_shape=(self.limit, LOGITS),
            action_dim=LOGITS,
            action_names=names,
            action_range=(),
            robot=None,
        )

    @property
    def forced(self) -> list[int]:
        """Any tokens do, but for the one that stops."""
        return [self.code.stop + 1 + index for index in range(self.limit)]

    def decode(self, output: Floats, observation: Observation) -> Floats:
        logits = output[: self.limit, 1:]
        return (logits - logits.mean(1, keepdims=True)) / (USUAL_DEVIATIONS * logits.std(1, keepdims=True))
