"""The other ranks' processes. If one ends or stalls, all are ended, and every call fails with the cause."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from multiprocessing.connection import Connection, Pipe, wait
from time import monotonic

from qi_models.errors import RequestError
from qi_models.files import first_line

log = logging.getLogger(__name__)

FOLLOW = "import sys; sys.path[:] = sys.argv[2:]; from qi_server.ranks.follower import main; main()"
WATCH_SECONDS, CAUSE_SECONDS, RELEASE_SECONDS = 0.1, 1, 10


class Team:
    def __init__(self, ranks: int) -> None:
        self.lost: str | None = None
        """Why it can work no more."""
        self.on_loss: Callable[[], None] = lambda: None
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._changed, self._is_closed = threading.Condition(), False
        self._answers, self._awaited = [0] * (ranks - 1), 0
        self._deadline, self._allowed, self._is_working = inf, 0.0, False
        for _ in range(1, ranks):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", FOLLOW, str(theirs.fileno()), *sys.path]
                self.processes.append(
                    subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
                )
            self._pipes.append(ours)
        self.watcher = threading.Thread(target=self._watch, name="qi-ranks", daemon=True)
        self.watcher.start()

    @contextmanager
    def working(self, seconds: float, goes_on: bool = False) -> Iterator[None]:
        """Around all that waits for other ranks. If the work `goes_on` after the block, so does its time."""
        self._require()
        self._deadline, self._allowed, self._is_working = monotonic() + seconds, seconds, True
        try:
            yield
        except BaseException as error:
            # The ranks are out of step now. A broken connection is only the effect of another's end.
            with self._changed:
                self._changed.wait_for(lambda: self.lost, CAUSE_SECONDS)
            if not isinstance(error, Exception):
                self._lose("rank 0 was interrupted")
                raise
            self._lose(f"rank 0 failed: {first_line(error)}")
            raise RequestError(self.lost or first_line(error), "unavailable") from error
        finally:
            with self._changed:
                self._deadline, self._is_working = self._deadline if goes_on else inf, False
                self._changed.notify_all()
        self._require()  # After an abort, the work ends with half its sums.

    def tell(self, message: Callable[[int], object]) -> None:
        for rank, pipe in enumerate(self._pipes, 1):
            pipe.send(message(rank))

    def await_answers(self) -> None:
        """Until every rank has given one more."""
        self._awaited += 1
        with self._changed:
            self._changed.wait_for(lambda: self.lost or min(self._answers) >= self._awaited)
        self._require()

    def close(self) -> None:
        self._is_closed = True
        for process in self.processes:
            process.kill()
            process.wait()

    def _require(self) -> None:
        if self.lost:
            raise RequestError(self.lost, "unavailable")

    def _lose(self, cause: str) -> None:
        with self._changed:
            if self.lost or self._is_closed:
                return
            self.lost = f"the model's {1 + len(self._pipes)} ranks have stopped, because {cause}"
            log.error("%s", self.lost)
            self._changed.notify_all()
        self.close()
        threading.Thread(target=self.on_loss, name="qi-abort", daemon=True).start()

    def _watch(self) -> None:
        while not self._is_closed:
            ready = wait(self._pipes, WATCH_SECONDS)
            causes = [self._hear(rank) for rank, pipe in enumerate(self._pipes, 1) if pipe in ready]
            if monotonic() > self._deadline:
                causes.append(f"one did not answer within {self._allowed:g} s")
            # One that ended without a word is why the others failed.
            for cause in sorted(filter(None, causes), key=lambda cause: " failed: " in cause)[:1]:
                self._lose(cause)
        with self._changed:
            if not self._changed.wait_for(lambda: not self._is_working, RELEASE_SECONDS):
                log.critical("This process still waits for the lost rank, and can only exit")
                os._exit(1)

    def _hear(self, rank: int) -> str | None:
        try:
            failure = self._pipes[rank - 1].recv()
        except (EOFError, OSError):
            status = self.processes[rank - 1].wait()
            return f"rank {rank} ended " + (f"on signal {-status}" if status < 0 else f"with status {status}")
        if failure:
            return f"rank {rank} failed: {failure}"
        with self._changed:
            self._answers[rank - 1] += 1
            self._changed.notify_all()
        return None
