"""From an observation to the network's inputs, and from its output to actions in the robot's units."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from qi_models.errors import LoadError, RequestError
from qi_models.groot.embodiment import Embodiment
from qi_models.groot.images import Resizer
from qi_models.interface import Call, Floats, Image, Observation, Signature
from qi_models.layers.qwen_vision import Grid
from qi_models.sampler import Arrays, Euler, Prefix
from qi_models.tokenizer import Tokenizer, check_ids

TOKEN_BUCKETS = (32, 128)
"""For all of the chat but its images."""
FRAME_SIZES = [(36, width) for width in range(36, 65)]
"""From square to 16:9."""
EMPTY_TASK = "Perform the task."


class Variant(NamedTuple):
    rows: int
    columns: int
    tokens: int


class Workload(NamedTuple):
    grids: list[Grid]
    openings: range
    """The tokens of the text that an image follows."""
    tokens: int
    sampler: Euler

    @property
    def views(self) -> int:
        return len(self.openings)


class Template(NamedTuple):
    """Qwen3-VL's chat of one turn."""

    start: list[int]
    opening: int
    image: int
    closing: int
    end: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Template":
        marks = tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|>")
        if len(marks) != 3:
            raise LoadError("the tokenizer is not Qwen3-VL's: it lacks the tokens that mark an image")
        return cls(
            tokenizer.encode("<|im_start|>user\n"),
            marks[0],
            marks[1],
            marks[2],
            tokenizer.encode("<|im_end|>\n"),
        )


@dataclass(frozen=True)
class GrootProcessor:
    signature: Signature
    embodiment: Embodiment
    views: tuple[tuple[int, int], ...]
    """For each frame that the model sees, its camera, and the one that stands in when that is absent."""
    resizer: Resizer
    tokenizer: Tokenizer
    template: Template
    vocabulary: int
    formalizes: bool
    sampler: Euler
    trained_delay: int = 0

    @property
    def relative(self) -> tuple[int, ...]:
        spans = (range(part.actions.start, part.actions.stop) for part in self.embodiment.relative)
        return tuple(index for span in spans for index in span)

    @cached_property
    def grids(self) -> list[Grid]:
        """Training's first."""
        sizes = [*(camera.size for camera in self.signature.cameras), *FRAME_SIZES]
        return list(dict.fromkeys(map(self.resizer.grid, sizes)))

    def workload(self) -> Workload:
        start = len(self.template.start)
        return Workload(
            self.grids, range(start, start + 2 * len(self.views), 2), TOKEN_BUCKETS[-1], self.sampler
        )

    def samples(self, observation: Observation) -> list[Call]:
        call = self.encode(observation)
        return [
            Call(
                Variant(*grid, tokens),
                {**call.arrays, "text_length": np.array([tokens])},
                [self.resizer.fit(call.frames[0].pixels, grid)] * len(self.views),
            )
            for tokens, grid in product(TOKEN_BUCKETS, self.grids)
        ]

    def count_tokens(self, prompt: str, state: Floats) -> int:
        return len(self._task(prompt))

    def encode(self, observation: Observation) -> Call:
        start, opening, image, closing, end = self.template
        ids = [*start, *[opening, closing] * len(self.views), *self._task(observation.prompt), *end]
        check_ids(ids, TOKEN_BUCKETS[-1], self.vocabulary)
        if image in ids:
            raise RequestError("prompt: it has the token that stands for an image")

        images = {index: image for index, image in enumerate(observation.images) if image is not None}
        grid = self._grid(images)
        frames = {index: self.resizer.frame(image) for index, image in images.items()}
        arrays = {
            "tokens": np.array(ids),
            "text_length": np.array([len(ids)]),
            "state": self.embodiment.encode_state(observation.state),
            "noise": observation.noise,
            **self.sampler.unguided,
        }
        variant = Variant(*grid, next(size for size in TOKEN_BUCKETS if size >= len(ids)))
        return Call(variant, arrays, [frames.get(own, frames[present]) for own, present in self.views])

    def encode_prefix(self, prefix: Prefix, observation: Observation) -> Arrays:
        actions = self.embodiment.from_robot(prefix.actions, observation.state)
        return self.sampler.continuing(prefix._replace(actions=actions))

    def decode(self, output: Floats, observation: Observation) -> Floats:
        return self.embodiment.to_robot(output, observation.state)

    def _task(self, prompt: str) -> list[int]:
        task = prompt or EMPTY_TASK
        if self.formalizes:
            task = "".join(c for c in task.lower() if c.isalnum() or c.isspace() or c == "_") or EMPTY_TASK
        return self.tokenizer.encode(task)

    def _grid(self, images: dict[int, Image]) -> Grid:
        shared: Grid | None = None
        for index, image in images.items():
            (height, width), name = image.shape[:2], self.signature.cameras[index].names[0]
            grid = self.resizer.grid((height, width))
            if grid not in self.grids or grid != (shared := shared or grid):
                raise RequestError(
                    f"{name}: got {width}x{height} pixels. This model keeps a frame's proportions, so "
                    "they must be the same for all cameras, and training's or from 1:1 to 16:9"
                )
        assert shared
        return shared
