"""Downloads from public Google Cloud Storage buckets, over plain HTTPS. No credentials are looked for."""

import base64
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

import google_crc32c
from filelock import FileLock
from huggingface_hub import constants
from pydantic import BaseModel, Field, NonNegativeInt
from rich.console import Console
from rich.progress import Progress

from qi_models.errors import LoadError
from qi_models.files import first_line

log = logging.getLogger(__name__)

SCHEME = "gs://"
ENDPOINT = "https://storage.googleapis.com"
LIST_TIMEOUT, READ_TIMEOUT = 5, 30
BLOCK = 2**20


class Blob(BaseModel):
    name: str
    size: NonNegativeInt
    generation: int
    crc32c: str


class Page(BaseModel):
    items: list[Blob] = []
    next_token: str | None = Field(None, alias="nextPageToken")


def fetch(address: str, cache_dir: Path, skipped: Sequence[str] = ()) -> Path:
    """The local copy of an object, or of all under a prefix but those that match `skipped`."""
    name = address.removeprefix(SCHEME).rstrip("/")
    target = _inside(cache_dir / "gs", name)
    finished = target.with_name(f"{target.name}.complete")
    if finished.exists() and target.exists():
        return target
    if constants.HF_HUB_OFFLINE:
        raise LoadError(f"{address} is not in {cache_dir}, and HF_HUB_OFFLINE forbids downloads")
    bucket, _, prefix = name.partition("/")
    try:
        blobs = [
            blob
            for blob in _list(bucket, prefix)
            if (not prefix or f"{blob.name}/".startswith(f"{prefix}/"))
            and not blob.name.endswith("/")
            and not any(fnmatch(blob.name[len(prefix) :].lstrip("/"), pattern) for pattern in skipped)
        ]
        if not blobs:
            raise LoadError(f"{address} does not exist")
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            _download_all(address, bucket, blobs, cache_dir / "gs" / bucket)
            finished.touch()
    except HTTPError as error:
        hint = "; only public buckets are read, so copy it with gcloud" if error.code in (401, 403) else ""
        raise LoadError(f"{address}: the bucket answered {error.code} {error.reason}{hint}") from error
    except (OSError, HTTPException, ValueError) as error:
        raise LoadError(
            f"{address} was not downloaded: {first_line(error)}. Starting again resumes"
        ) from error
    return target


def _list(bucket: str, prefix: str) -> Iterator[Blob]:
    # A bucket may let anyone read an object, and yet not list it.
    with suppress(HTTPError):
        if prefix:
            with urlopen(_url(bucket, prefix), timeout=LIST_TIMEOUT) as response:
                yield Blob.model_validate_json(response.read())
            return
    query = {"prefix": f"{prefix}/" if prefix else ""}
    while True:
        with urlopen(_url(bucket, "", **query), timeout=LIST_TIMEOUT) as response:
            page = Page.model_validate_json(response.read())
        yield from page.items
        if not page.next_token:
            return
        query["pageToken"] = page.next_token


def _download_all(address: str, bucket: str, blobs: Sequence[Blob], root: Path) -> None:
    paths = [_inside(root, blob.name) for blob in blobs]
    missing = [(blob, path) for blob, path in zip(blobs, paths, strict=True) if not _matches(path, blob)]
    needed = sum(blob.size - _size(_partial(path, blob)) for blob, path in missing)
    root.mkdir(exist_ok=True)
    if needed > (free := shutil.disk_usage(root).free):
        raise LoadError(f"{address} needs {needed / 1e9:.1f} GB in {root}, and {free / 1e9:.1f} GB are free")
    log.info("Downloading %.1f GB of %s to %s", needed / 1e9, address, root)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Downloading", total=needed)
        for blob, path in missing:
            _download(bucket, blob, path, lambda size: bar.advance(task, size))


def _download(bucket: str, blob: Blob, path: Path, advance: Callable[[int], None]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, url = _partial(path, blob), _url(bucket, blob.name, alt="media", generation=str(blob.generation))
    with partial.open("ab") as file:
        while (start := file.tell()) < blob.size:
            # A connection that breaks is opened again for as long as each brings something.
            with (
                urlopen(Request(url, headers={"Range": f"bytes={start}-"}), timeout=READ_TIMEOUT) as response,
                suppress(HTTPException, ConnectionError, TimeoutError),
            ):
                if response.status != 206:
                    file.truncate(file.seek(0))
                while file.tell() < blob.size and (block := response.read1(BLOCK)):
                    advance(file.write(block))
            if file.tell() <= start:
                raise ConnectionError(f"{blob.name} stopped at byte {file.tell()} of {blob.size}")
        file.flush()
        os.fsync(file.fileno())
    if not _matches(partial, blob):
        partial.unlink()
        raise OSError(f"{blob.name} arrived damaged")
    partial.replace(path)


def _matches(path: Path, blob: Blob) -> bool:
    if not path.is_file() or _size(path) != blob.size:
        return False
    checksum = google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            checksum.update(block)
    return checksum.digest() == base64.b64decode(blob.crc32c)


def _url(bucket: str, name: str, **query: str) -> str:
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST", ENDPOINT).rstrip("/")
    path = f"{quote(bucket, safe='')}/o/{quote(name, safe='')}".rstrip("/")
    return f"{endpoint}/storage/v1/b/{path}?{urlencode(query)}"


def _inside(root: Path, name: str) -> Path:
    if {"", ".", ".."} & set(name.split("/")):
        raise LoadError(f"the name {name!r} in a bucket cannot be stored as a file")
    return root / name


def _partial(path: Path, blob: Blob) -> Path:
    """Named after the generation, so that halves of two versions never join."""
    return path.with_name(f"{path.name}.{blob.generation}.part")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
