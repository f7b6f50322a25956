"""The frozen parts that no FastWAM checkpoint holds: Wan2.2's VAE, UMT5 and its tokenizer."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qi_models.errors import LoadError
from qi_models.fastwam.prompts import DiskCache, Encoder, encode_apart
from qi_models.files import stamp
from qi_models.interface import Options
from qi_models.layers.umt5 import Umt5
from qi_models.layers.wan_files import Vae, read_vae
from qi_models.sources import fetch_checkpoint
from qi_models.tokenizer import locate_tokenizer, read_tokenizer

WAN, UMT5 = "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "google/umt5-xxl"
END = "</s>"


class Parts(NamedTuple):
    vae: Vae
    tokenize: Callable[[str], list[int]]
    """With the token that ends a text."""
    encoder: Encoder


def find_parts(
    folder: Path, options: Options, text_width: int, text_encoder: str = WAN, tokenizer: str = UMT5
) -> Parts:
    """The small ones first, so that their faults are told before 11 GB are downloaded."""
    tokenize, vocabulary = _read_tokenizer(
        locate_tokenizer(options.tokenizer, folder, tokenizer, ("tokenizer.json",))
    )
    vae = read_vae(_find(folder, "vae", WAN, options), options.predict_frames)
    umt5 = Umt5(_find(folder, "text_encoder", text_encoder, options))
    if umt5.config.d_model != text_width or umt5.config.vocab_size < vocabulary:
        raise LoadError(
            f"{umt5.folder} has width {umt5.config.d_model} and {umt5.config.vocab_size} tokens; "
            f"the model reads width {text_width}, and the tokenizer has {vocabulary} tokens"
        )
    identity = stamp([*umt5.tensors.files, umt5.folder / "config.json"])
    encoder = DiskCache(partial(encode_apart, umt5.folder), identity, options.cache_dir / "prompts")
    return Parts(vae, tokenize, encoder)


def _find(folder: Path, part: str, repository: str, options: Options) -> Path:
    try:
        own = folder / part
        return (
            own if own.is_dir() else fetch_checkpoint(f"{repository}/{part}", options.cache_dir)
        ).absolute()
    except LoadError as error:
        raise LoadError(f"{folder / part} is missing, and {error}") from error


def _read_tokenizer(path: Path) -> tuple[Callable[[str], list[int]], int]:
    tokenizer = read_tokenizer(path, needs_bos=False)
    if len(end := tokenizer.encode(END)) != 1:
        raise LoadError(f"the tokenizer {path} has no {END} token, so it is not UMT5's")
    return lambda text: [*tokenizer.encode(text), *end], tokenizer.size
