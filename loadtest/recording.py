"""Running a fleet while scraping its server."""

import gc
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

import numpy as np
import uvloop
from numpy.typing import NDArray

from loadtest.robots import ROW, Fleet, Outcome, Plan
from loadtest.target import Target


@dataclass
class Recording:
    """Times are those of the monotonic clock, which processes share."""

    plan: Plan
    metadata: dict[str, Any] = field(default_factory=dict)
    log: NDArray[Any] = field(default_factory=lambda: np.zeros(0, ROW))
    scrapes: list[dict[str, float]] = field(default_factory=list)
    faults: list[dict[str, Any]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def scrape(self, target: Target) -> None:
        try:
            began = monotonic()
            self.scrapes.append(target.scrape() | {"began": began, "ended": monotonic()})
        except OSError as error:
            self.errors.append(f"a scrape failed: {error}")

    def requests_seen(self) -> int:
        return int(self.scrapes[-1]["qi_requests_total"] - self.scrapes[0]["qi_requests_total"])


@contextmanager
def record(target: Target, recording: Recording, scrape_seconds: float) -> Iterator[Connection]:
    """Yields a pipe that turns readable when the fleet is done. Leaving the block stops it early.

    The fleet has a process of its own, so that scrapes and the progress bar stay out of its timings.
    """

    def watch() -> None:
        while not finished.wait(scrape_seconds):
            recording.scrape(target)

    recording.metadata = target.metadata()
    recording.scrape(target)
    spawn, finished = multiprocessing.get_context("spawn"), threading.Event()
    ours, theirs = spawn.Pipe()
    fleet = spawn.Process(target=_run_fleet, args=(target.url, recording.metadata, recording.plan, theirs))
    watcher = threading.Thread(target=watch, daemon=True)
    fleet.start()
    theirs.close()
    ours.recv()
    watcher.start()
    try:
        yield ours
    finally:
        finished.set()
        ours.send("stop")
        recording.log, errors = ours.recv()
        recording.errors += errors
        fleet.join()
        watcher.join()
        recording.scrape(target)


def _run_fleet(url: str, metadata: dict[str, Any], plan: Plan, parent: Connection) -> None:
    # Ctrl-C reaches the whole group. The parent answers it, and still wants the log.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # It also ends when the parent dies and the pipe closes.
    listener = threading.Thread(target=parent.poll, args=[None])
    listener.start()
    fleet = Fleet(url, metadata, plan, stopped=lambda: not listener.is_alive())
    gc.freeze()
    parent.send("started")
    uvloop.run(fleet.run())
    parent.send((fleet.log[fleet.log["outcome"] != Outcome.UNSENT], sorted(fleet.errors)))
