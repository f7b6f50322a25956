"""The prompt: twelve labelled frames, then four of the car's poses as text, and the command."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from qi_models.interface import Floats
from qi_models.qwen_drive.ego import COMMANDS, FARTHEST, TICKS
from qi_models.tokenizer import Tokenizer

VIEWS = {"front": "<FRONT VIEW>", "front_left": "<FRONT LEFT VIEW>", "front_right": "<FRONT RIGHT VIEW>"}
MOMENTS = {-15: "t-1.5s", -10: "t-1.0s", -5: "t-0.5s", 0: "t-0s"}
"""The ticks of the frames, and of the poses that are printed."""
# Training's words, to the letter. Its colon is the wide one.
INSTRUCTION = (
    "The input images are organized by camera view. Each view contains 4 temporal frames captured at 0.5s "
    "intervals (frame 0 at t-1.5s, frame 3 is the current frame at t=0s).\n"
    "1. Historical trajectories (x, y, heading) in the current frame's ego coordinate system. Positive x "
    "points forward, positive y points left, and a positive heading indicates a left turn\uff1a\n"
    "{poses}2. Active navigation command: [{command}]"
)
REQUEST = "\n\nGive a one-sentence brief reasoning of the ego's future driving decision ONLY."


@dataclass(frozen=True)
class Chat:
    tokenizer: Tokenizer
    turn_marks: tuple[int, int]
    image_marks: tuple[int, int]
    """Each is the token that opens, and the one that closes."""
    reasons: bool

    @cached_property
    def closing(self) -> list[int]:
        return [self.turn_marks[1], *self.tokenizer.encode("\n")]

    @cached_property
    def start(self) -> list[int]:
        """Up to the instruction, without the images' own tokens."""
        ids = self._opening("user")
        for tag in VIEWS.values():
            ids += self.tokenizer.encode(tag)
            for frame in range(len(MOMENTS)):
                ids += [*self.tokenizer.encode(f"frame: {frame}"), *self.image_marks]
        return ids

    @cached_property
    def openings(self) -> dict[tuple[str, int], int]:
        """For each view and tick, the token that its image follows."""
        places = (place for place, token in enumerate(self.start) if token == self.image_marks[0])
        return dict(zip(product(VIEWS, MOMENTS), places, strict=True))

    @cached_property
    def most_tokens(self) -> int:
        farthest = np.tile([FARTHEST, FARTHEST, np.pi], (len(TICKS), 1)) * (np.array(TICKS) < 0)[:, None]
        return max(len(self.ids(sign * farthest, i)) for sign in (1, -1) for i in range(len(COMMANDS)))

    def ids(self, poses: Floats, command: int) -> list[int]:
        """Without reasoning, the assistant's turn is closed at once."""
        lines = (
            f" -{label}: ({', '.join(f'{value:.4f}' for value in poses[TICKS.index(tick)])});\n"
            for tick, label in MOMENTS.items()
        )
        text = INSTRUCTION.format(poses="".join(lines), command=COMMANDS[command].upper())
        ids = [*self.start, *self.tokenizer.encode(text + REQUEST * self.reasons), *self.closing]
        return ids + self._opening("assistant") + ([] if self.reasons else self.closing)

    def _opening(self, role: str) -> list[int]:
        return [self.turn_marks[0], *self.tokenizer.encode(role), *self.tokenizer.encode("\n")]
