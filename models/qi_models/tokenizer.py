"""Text to token ids, from a SentencePiece model or a `tokenizer.json`."""

import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import sentencepiece
import tokenizers

from qi_models.errors import LoadError
from qi_models.files import first_line
from qi_models.sources import fetch_hub_file


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    """Adds no special token."""
    bos: int
    size: int


def locate_tokenizer(
    given: Path | None,
    checkpoint: Path,
    hub_id: str,
    names: tuple[str, ...],
    download: Callable[[], Path] | None = None,
) -> Path:
    """Look where the user says, else in the checkpoint, the hub's cache, then `download` or the hub."""
    if given and given.is_file():
        return given
    folder = given or checkpoint / "tokenizer"
    for path in (folder / name for name in names):
        if path.is_file():
            return path
    if given:
        raise LoadError(f"--tokenizer {given} is neither a file nor a folder with {' or '.join(names)}")
    try:
        cached = (huggingface_hub.try_to_load_from_cache(hub_id, name) for name in names)
        found = next((Path(path) for path in cached if isinstance(path, str)), None)
        found = found or (download() if download else fetch_hub_file(hub_id, names[0]))
    except (LoadError, ValueError) as error:
        raise LoadError(
            f"no tokenizer: {folder / names[0]} is missing, and {error}. Pass --tokenizer PATH"
        ) from error
    return found


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        if path.suffix.lower() == ".json":
            fast = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            fast.no_padding()
            fast.no_truncation()
            tokenizer = Tokenizer(
                lambda text: fast.encode(text, add_special_tokens=False).ids,
                fast.token_to_id("<bos>"),
                fast.get_vocab_size(),
            )
        else:
            pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
            tokenizer = Tokenizer(pieces.encode, pieces.bos_id(), pieces.vocab_size())
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise LoadError(f"{path} is not a tokenizer: {first_line(error)}") from error
    if tokenizer.bos is None or tokenizer.bos < 0:
        raise LoadError(f"the tokenizer {path} has no <bos> token")
    return tokenizer


def hashing_tokenizer(vocabulary: int) -> Tokenizer:
    """For random weights. As in Gemma's, a word is one token and so is each digit."""

    split = re.compile(r" ?[^\W\d]+|.", re.DOTALL).findall

    @lru_cache(maxsize=1024)
    def token(piece: str) -> int:
        return 1 + zlib.crc32(piece.encode()) % (vocabulary - 1)

    return Tokenizer(lambda text: list(map(token, split(text))), 0, vocabulary)
