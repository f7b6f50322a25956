"""The flight recorder: the latest calls, in a folder of bounded size. A call only ever adds to a queue."""

import fcntl
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import Empty, Full, Queue
from typing import TYPE_CHECKING, Any, NamedTuple

from qi_models.errors import LoadError
from qi_models.interface import Floats
from qi_server import recording, wire
from qi_server.settings import ServerSettings

if TYPE_CHECKING:
    from qi_server.policy import Policy

log = logging.getLogger(__name__)

SEGMENTS = 8
"""The oldest is deleted to make room for the next."""
QUEUED_CALLS = 16
SYNC_SECONDS = 1.0
"""A power cut loses about this much."""
REST_SECONDS = 0.002
"""Lets the reply leave before this thread asks for the GIL."""
WARNING_SECONDS = 10.0
CALL_BYTES, FILE_BYTES = 512, 4096
"""At most what MCAP adds to each, with its indexes."""


class Call(NamedTuple):
    number: int
    time: int
    fields: dict[str, Any]


class Segment:
    def __init__(self, path: Path, facts: Mapping[str, str]) -> None:
        self._file, self.size = path.open("xb"), FILE_BYTES
        self._writer, self._channel = recording.start_file(self._file, facts)

    def write(self, call: Call, data: bytes) -> None:
        self.size += len(data) + CALL_BYTES
        self._writer.add_message(self._channel, call.time, data, call.time, call.number % 2**32)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        # Or the recording would fill the page cache, which a Jetson shares with its GPU.
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with self._file:
            self._writer.finish()
            self.sync()

    def abandon(self) -> None:
        """Without an end, so that it reads as far as it is whole."""
        with suppress(OSError):
            self._file.close()


class Recorder:
    def __init__(self, folder: Path, megabytes: int, facts: Mapping[str, str]) -> None:
        self._folder, self._limit, self._facts = folder, megabytes * 10**6, facts
        self._queue: Queue[Call | None] = Queue(QUEUED_CALLS)
        self._numbers, self._warned = itertools.count(), -WARNING_SECONDS
        self._segment: Segment | None = None
        self._overflowed = self._failed = 0
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._handle = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._next_segment(0).sync()
            except OSError:
                os.close(self._handle)
                raise
        except OSError as error:
            reason = "another server records there" if isinstance(error, BlockingIOError) else error.strerror
            raise LoadError(f"--record {folder}: {reason}") from error
        self._thread = threading.Thread(target=self._run, name="qi-recorder", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        return self._overflowed + self._failed

    def add(self, message: Mapping[str, Any], noise: Floats, actions: Floats | None) -> None:
        """`actions` is None where the model gave none that could be sent."""
        fields = {"observation": message, "noise": noise, "actions": actions}
        try:
            self._queue.put_nowait(Call(next(self._numbers), time.time_ns(), fields))
        except Full:
            self._overflowed += 1

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        os.close(self._handle)

    def _run(self) -> None:
        synced, told = time.monotonic(), 0
        while True:
            with suppress(Empty):
                if not (call := self._queue.get(timeout=SYNC_SECONDS)):
                    break
                if self._queue.empty():
                    time.sleep(REST_SECONDS)
                self._write(call)
                del call
            if self._segment and time.monotonic() - synced >= SYNC_SECONDS:
                with self._surviving():
                    self._segment.sync()
                synced = time.monotonic()
            if told < self._overflowed:
                told = self._overflowed
                self._warn("the disk does not keep up")
        if self._segment:
            with self._surviving():
                self._segment.close()

    def _write(self, call: Call) -> None:
        with self._surviving(losing=1):
            data = wire.pack(call.fields)
            size, segment = len(data) + CALL_BYTES, self._segment
            if FILE_BYTES + size > self._limit:
                raise ValueError("a call is larger than record_mb")
            if not segment or segment.size + size > self._limit // SEGMENTS:
                segment = self._next_segment(size)
            segment.write(call, data)

    def _next_segment(self, first_call: int) -> Segment:
        if self._segment:
            self._segment.close()
            self._segment = None
        # Numbered and not dated, because a board's clock may go back after a power cut.
        paths = sorted(self._folder.glob(recording.SEGMENTS))
        number = 1 + int(paths[-1].stem.removeprefix("qi-")) if paths else 0
        used = sum(path.stat().st_size for path in paths) + max(
            self._limit // SEGMENTS, FILE_BYTES + first_call
        )
        while paths and used > self._limit:
            used -= paths[0].stat().st_size
            paths.pop(0).unlink()
        self._segment = Segment(self._folder / f"qi-{number:08}.mcap", self._facts)
        os.fsync(self._handle)
        return self._segment

    @contextmanager
    def _surviving(self, losing: int = 0) -> Iterator[None]:
        """The robot goes on, whatever happens to its recording."""
        try:
            yield
        except (OSError, ValueError, TypeError, OverflowError) as error:
            self._failed += losing
            self._warn(str(error))
            if isinstance(error, OSError):
                if self._segment:
                    self._segment.abandon()
                    self._segment = None
                time.sleep(SYNC_SECONDS)  # Or a full disk would get an empty file for each call.

    def _warn(self, reason: str) -> None:
        if time.monotonic() - self._warned >= WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning("The recorder has lost %d calls so far: %s", self.lost, reason)


@contextmanager
def recording_calls(policy: "Policy", settings: ServerSettings) -> Iterator[None]:
    """Records the policy's calls while the block lasts, if the settings ask for that."""
    if not settings.record:
        yield
        return
    facts = {
        key: str(policy.metadata[key]) for key in ("family", "precision", "steps", "device", "qi_version")
    }
    with closing(Recorder(settings.record, settings.record_mb, facts)) as policy.recorder:
        try:
            yield
        finally:
            policy.recorder = None
