"""Each prompt meets the 11 GB text encoder once. Its rows are then kept, in memory and on disk."""

import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from qi_models.errors import RequestError
from qi_models.files import first_line

log = logging.getLogger(__name__)

MEMORY_ENTRIES, DISK_ENTRIES, MAX_WAITING = 64, 512, 16
"""An entry is 16 kB a token, so at most 2 MB."""
FORMAT = "v1"
ENCODER_SECONDS = 1800

Ids = tuple[int, ...]
Rows = NDArray[np.float32]
Encoder = Callable[[Sequence[Ids]], Sequence[Rows]]


class PromptCache:
    """One background thread gets what is missing. Only `rows` ever waits for it."""

    def __init__(self, encoder: Encoder, tasks: Sequence[Ids] = ()) -> None:
        """`tasks` are beyond the limits, and never evicted."""
        self._encoder, self._tasks, self._lock = encoder, frozenset(tasks), threading.Lock()
        self._rows: OrderedDict[Ids, Rows] = OrderedDict()
        self._waiting: dict[Ids, Future[None]] = {}
        self._next: Future[None] = Future()
        """Of the batch that has not started."""

    def learn(self, prompts: Sequence[Ids]) -> Future[None] | None:
        """None if all are in memory. Otherwise ask again once the future is done, unless it has failed."""
        with self._lock:
            for ids in self._rows.keys() & prompts:
                self._rows.move_to_end(ids)
            if not (missing := [ids for ids in prompts if ids not in self._rows]):
                return None
            if len({*self._waiting, *missing} - self._tasks) > MAX_WAITING:
                raise RequestError(
                    f"prompt: {MAX_WAITING} new prompts are being encoded; try again", "unavailable"
                )
            if not self._waiting:
                threading.Thread(target=self._work, name="qi-prompts", daemon=True).start()
            futures = [self._waiting.setdefault(ids, self._next) for ids in missing]
            return futures[0]

    def rows(self, ids: Ids) -> Rows:
        while (rows := self._rows.get(ids)) is None:
            if future := self.learn([ids]):
                future.result()
        return rows

    def _work(self) -> None:
        has_work = True
        while has_work:
            with self._lock:
                batch, future, self._next = list(self._waiting), self._next, Future()
            encoded, failure = {}, None
            try:
                encoded = dict(zip(batch, self._encoder(batch), strict=True))
            except Exception as error:
                log.error("The text encoder failed: %s", first_line(error))
                failure = RequestError(
                    "prompt: the text encoder failed; the server's log has the cause", "unavailable"
                )
            for rows in encoded.values():
                rows.flags.writeable = False
            with self._lock:
                self._rows.update(encoded)
                for ids in [ids for ids in self._rows if ids not in self._tasks][:-MEMORY_ENTRIES]:
                    del self._rows[ids]
                for ids in batch:
                    del self._waiting[ids]
                has_work = bool(self._waiting)
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(None)


class DiskCache:
    """An encoder that remembers. A file that is damaged or cannot be written only costs time."""

    def __init__(self, encoder: Encoder, identity: str, folder: Path) -> None:
        self._encoder, self._identity, self._folder = encoder, identity, folder

    def __call__(self, prompts: Sequence[Ids]) -> list[Rows]:
        found = {ids: rows for ids in prompts if (rows := self._read(ids)) is not None}
        if missing := [ids for ids in prompts if ids not in found]:
            found.update(zip(missing, self._encoder(missing), strict=True))
            try:
                self._write({ids: found[ids] for ids in missing})
            except OSError as error:
                log.warning("Encoded prompts cannot be kept in %s: %s", self._folder, error.strerror)
        return [found[ids] for ids in prompts]

    def _path(self, ids: Ids) -> Path:
        digest = hashlib.sha256(json.dumps([self._identity, ids]).encode()).hexdigest()[:32]
        return self._folder / f"{FORMAT}-{digest}.safetensors"

    def _read(self, ids: Ids) -> Rows | None:
        try:
            ((checksum, rows),) = load(self._path(ids).read_bytes()).items()
        except (OSError, SafetensorError, ValueError):
            return None
        with suppress(OSError):
            os.utime(self._path(ids))
        return rows if checksum == _checksum(rows) else None

    def _write(self, entries: dict[Ids, Rows]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for ids, rows in entries.items():
            self._path(ids).write_bytes(save({_checksum(rows): rows}))
        files = sorted(self._folder.glob("*.safetensors"), key=lambda path: path.stat().st_mtime_ns)
        for path in files[:-DISK_ENTRIES]:
            path.unlink(missing_ok=True)


def encode_apart(folder: Path, prompts: Sequence[Ids]) -> list[Rows]:
    """In a process of its own, which shares no interpreter lock or thread pool with a control loop."""
    log.info("Encoding %d new prompts on the CPU", len(prompts))
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("text_process.py"), folder],
        input=json.dumps({"path": sys.path, "prompts": prompts}).encode(),
        capture_output=True,
        timeout=ENCODER_SECONDS,
    )
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"its process ended with status {result.returncode}: {cause}")
    rows = load(result.stdout)
    return [rows[str(index)] for index in range(len(prompts))]


def _checksum(rows: Rows) -> str:
    return hashlib.sha256(rows.data).hexdigest()
