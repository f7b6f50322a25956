"""The tokens that MiniCPM-V's chat template makes of one turn: each frame on a line, and then the task."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qi_models.errors import LoadError, RequestError
from qi_models.tokenizer import Tokenizer, check_ids

TEXT_BUCKETS = (32, 96, 128, 256)
"""For all of the chat but its images."""
IMAGE = "<|image_pad|>"
MARKS = ("<|im_start|>", "<|im_end|>", "<image>", "</image>", "<image_id>", "</image_id>", IMAGE)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
TRAITS = {
    "puts each part of a turn on its own line": r"join\(\s*['\"]\\n['\"]\s*\)",
    "turns thinking off by default": r"set\s+enable_thinking\s*=\s*[Ff]alse",
}
"""In which templates of this kind differ."""


@dataclass(frozen=True)
class Chat:
    tokenizer: Tokenizer
    vocabulary: int
    image: int
    """The id of the tokens that a frame's replace."""
    views: int
    image_tokens: int
    numbers_views: bool = True
    introduction: str = ""
    """What training put before each of this robot's tasks."""

    @cached_property
    def opening(self) -> list[int]:
        """Up to the end of the last frame."""
        ids: list[int] = []
        for view in range(self.views):
            before, number = "</image>\n" if view else "<|im_start|>user\n", f"<image_id>{view}</image_id>"
            ids += self.tokenizer.encode(f"{before}{number * self.numbers_views}<image>")
            ids += [self.image] * self.image_tokens
        return ids + self.tokenizer.encode("</image>")

    @property
    def image_places(self) -> list[int]:
        return [place for place, token in enumerate(self.opening) if token == self.image]

    @cached_property
    def lengths(self) -> list[int]:
        """Those for which there is a graph."""
        return [self.views * self.image_tokens + size for size in TEXT_BUCKETS]

    def encode(self, task: str) -> list[int]:
        text = task if task.startswith(self.introduction) else self.introduction + task
        rest = self.tokenizer.encode(f"\n{text}".rstrip() + ENDING)
        if self.image in rest:
            raise RequestError("prompt: it has the token that stands for an image")
        check_ids(ids := self.opening + rest, self.lengths[-1], self.vocabulary)
        return ids


def check_marks(tokenizer: Tokenizer, image: int, source: Path) -> None:
    if lacking := [mark for mark in MARKS if len(tokenizer.encode(mark)) != 1]:
        raise LoadError(f"{source} is not MiniCPM-V's tokenizer: it has no token {lacking[0]}")
    if tokenizer.encode(IMAGE) != [image]:
        raise LoadError(f"{source}: its {IMAGE} is not config.json's image_token_id, {image}")


def check_template(path: Path) -> None:
    """A template is a program, so Qi runs none. It only checks that this is of the kind it follows."""
    try:
        template = path.read_text("utf-8", "replace")
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from error
    for trait, pattern in TRAITS.items():
        if not re.search(pattern, template):
            raise LoadError(f"{path} is not MiniCPM-V 4.6's chat template, which {trait}")
