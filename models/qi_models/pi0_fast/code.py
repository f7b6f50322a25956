"""FAST: a chunk's cosine coefficients, rounded, written as characters and packed by a BPE tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
import tokenizers
from pydantic import Field, FiniteFloat

from qi_models.errors import LoadError, Undecodable
from qi_models.files import Stored, first_line, read_json
from qi_models.interface import Floats, Options
from qi_models.sources import fetch_checkpoint
from qi_models.tokenizer import Tokenizer, locate_tokenizer

CONFIG = "processor_config.json"
BPE_FILES = ("tokenizer.json", "bpe_tokenizer/tokenizer.json")
BROKEN_CHARACTER = "\ufffd"


class Config(Stored):
    scale: Annotated[FiniteFloat, Field(gt=0)]
    min_token: int


class Code(Protocol):
    @property
    def stop(self) -> int: ...

    def decode(self, tokens: list[int], logits: Floats, shape: tuple[int, int]) -> Floats: ...


class AnyTokens:
    """For random weights, which write no chunk and soon repeat one token. Their logits stand in for it."""

    stop = -1

    def decode(self, tokens: list[int], logits: Floats, shape: tuple[int, int]) -> Floats:
        return np.tanh(np.resize(logits[::-1], shape))


@dataclass(frozen=True)
class Fast:
    """A model writes `opening`, the chunk's tokens, then `stop`."""

    opening: list[int]
    stop: int
    first: int
    """The model's token for FAST's first. The others count down from it."""
    bpe: tokenizers.Tokenizer
    config: Config

    def decode(self, tokens: list[int], logits: Floats, shape: tuple[int, int]) -> Floats:
        """Where the training stacks give zeros, or pad or cut the coefficients, this raises."""
        start, rows = len(self.opening), np.arange(shape[0])
        if tokens[:start] != self.opening:
            raise Undecodable("they do not start with 'Action: '")
        if self.stop not in tokens[start:]:
            raise Undecodable(f"they have no end within {len(tokens)} tokens")
        text = self._unpack(tokens[start : tokens.index(self.stop, start)])
        if len(text) != shape[0] * shape[1]:
            raise Undecodable(f"they hold {len(text)} coefficients, expected {shape[0]} x {shape[1]}")
        coefficients = (np.array(list(map(ord, text))) + self.config.min_token) / self.config.scale
        waves = np.cos(np.pi * (rows[:, None] + 0.5) * rows / len(rows)) * np.sqrt(
            (1 + (rows > 0)) / len(rows)
        )
        return waves @ coefficients.reshape(shape)

    def _unpack(self, tokens: list[int]) -> str:
        for token in tokens:
            if token > self.first or self.bpe.id_to_token(self.first - token) is None:
                raise Undecodable(f"{token} is not one of FAST's")
        text = self.bpe.decode([self.first - token for token in tokens], skip_special_tokens=False)
        if BROKEN_CHARACTER in text:
            raise Undecodable("a coefficient is cut in two")
        return text


def read_code(folder: Path, name: str, text: Tokenizer, skipped: int, options: Options) -> Fast:
    """FAST's tokens end the text's vocabulary, but for `skipped` ones."""
    path = locate_tokenizer(
        options.action_tokenizer,
        folder,
        name,
        (CONFIG,),
        lambda: fetch_checkpoint(name, options.cache_dir) / CONFIG,
        "action_tokenizer",
    )
    config, files = read_json(path, Config), [path.parent / file for file in BPE_FILES]
    file = next(filter(Path.is_file, files), files[0])
    try:
        bpe = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise LoadError(f"{file} is not a tokenizer: {first_line(error)}") from error
    return Fast(
        text.encode("Action: "), text.encode("|")[-1], text.size - text.added - 1 - skipped, bpe, config
    )
