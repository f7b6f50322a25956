"""Text to token ids, from a SentencePiece model or a `tokenizer.json`."""

import hashlib
import logging
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import tokenizers

from qi_models.errors import LoadError, RequestError
from qi_models.files import first_line
from qi_models.sources import fetch_hub_file, find_side_file

log = logging.getLogger(__name__)

NO_TOKEN = -1
SPARE_TOKENS, SPARE_SHARE = 64, 0.005
"""An embedding and its tokenizer differ in size by up to the larger of these."""


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    """Adds no special token."""
    bos: int
    size: int
    added: int = 0
    """How many of its tokens, at the end, were added after it was trained."""
    decode: Callable[[list[int]], str] | None = None
    """Leaves out special tokens."""


def check_size(tokenizer: Tokenizer, vocabulary: int) -> None:
    if abs(tokenizer.size - vocabulary) > max(SPARE_TOKENS, SPARE_SHARE * vocabulary):
        log.warning(
            "the tokenizer has %d tokens and the model %d: unless it is training's, actions are wrong",
            tokenizer.size,
            vocabulary,
        )


def check_ids(ids: Sequence[int], most: int, vocabulary: int) -> None:
    if len(ids) > most:
        # Training would cut some off: a part of the task, or of the state.
        raise RequestError(f"prompt: it makes {len(ids)} tokens, and the model takes at most {most}")
    if max(ids) >= vocabulary:
        raise RequestError(f"prompt: it has token {max(ids)}, and the model knows {vocabulary} tokens")


def locate_tokenizer(
    given: Path | None,
    checkpoint: Path,
    hub_id: str,
    names: tuple[str, ...],
    download: Callable[[], Path] | None = None,
    part: str = "tokenizer",
) -> Path:
    """Look where the user says, else in the checkpoint, the hub's cache, then `download` or the hub."""
    if given and given.is_file():
        return given
    folder, flag = given or checkpoint / part, f"--{part.replace('_', '-')}"
    for path in (folder / name for name in names):
        if path.is_file():
            return path
    if given:
        raise LoadError(f"{flag} {given} is neither a file nor a folder with {' or '.join(names)}")
    try:
        found = next(filter(None, (find_side_file(checkpoint, hub_id, name) for name in names)), None)
        found = found or (download() if download else fetch_hub_file(hub_id, names[0]))
    except (LoadError, ValueError) as error:
        raise LoadError(
            f"no tokenizer: {folder / names[0]} is missing, and {error}. Pass {flag} PATH"
        ) from error
    return found


def read_tokenizer(path: Path, needs_bos: bool = True) -> Tokenizer:
    try:
        tokenizer = _parse(_File(hashlib.sha256(path.read_bytes()).digest(), path.suffix.lower(), path))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise LoadError(f"{path} is not a tokenizer: {first_line(error)}") from error
    if needs_bos and tokenizer.bos == NO_TOKEN:
        raise LoadError(f"the tokenizer {path} has no <bos> token")
    return tokenizer


@dataclass(frozen=True)
class _File:
    digest: bytes
    suffix: str
    path: Path = field(compare=False)


@lru_cache(maxsize=2)
def _parse(file: _File) -> Tokenizer:
    """Once for equal content: it can hold the GIL for half a second, and a weight update asks again."""
    if file.suffix == ".json":
        fast = tokenizers.Tokenizer.from_str(file.path.read_text("utf-8-sig"))
        fast.no_padding()
        fast.no_truncation()
        return Tokenizer(
            lambda text: fast.encode(text, add_special_tokens=False).ids,
            NO_TOKEN if (bos := fast.token_to_id("<bos>")) is None else bos,
            fast.get_vocab_size(),
            fast.get_vocab_size() - fast.get_vocab_size(with_added_tokens=False),
            fast.decode,
        )
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(file.path))
    return Tokenizer(pieces.encode, pieces.bos_id(), pieces.vocab_size())


def hashing_tokenizer(vocabulary: int) -> Tokenizer:
    """For random weights. As in Gemma's, a word is one token and so is each digit."""

    split = re.compile(r" ?[^\W\d]+|.", re.DOTALL).findall

    @lru_cache(maxsize=1024)
    def token(piece: str) -> int:
        return 1 + zlib.crc32(piece.encode()) % (vocabulary - 1)

    return Tokenizer(lambda text: list(map(token, split(text))), 0, vocabulary)
