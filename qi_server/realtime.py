"""Keeping the operating system and the interpreter from interrupting a call."""

import gc
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from qi_models.errors import LoadError
from qi_server.settings import ServerSettings
from qi_server.wire import keep_freed_memory

SWITCH_SECONDS = 0.0002
GARBAGE_OBJECTS = 700


def reserve_cpus(settings: ServerSettings) -> None:
    """Done before loading, so that every later thread inherits the CPUs, and a refusal comes at once."""
    if settings.cpus:
        if missing := set(settings.cpus) - os.sched_getaffinity(0):
            raise LoadError(
                f"cpus: this process may use {sorted(os.sched_getaffinity(0))}, not {min(missing)}"
            )
        os.sched_setaffinity(0, settings.cpus)
    if settings.realtime_priority and len(os.sched_getaffinity(0)) < 2:
        raise LoadError("realtime_priority needs two CPUs: the thread that waits for the GPU keeps one busy")
    with ThreadPoolExecutor(1) as trial:
        trial.submit(raise_priority, settings).result()


def raise_priority(settings: ServerSettings) -> None:
    """For the calling thread, and those that it starts."""
    if not settings.realtime_priority:
        return
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(settings.realtime_priority))
    except OSError as error:
        raise LoadError(
            f"realtime_priority {settings.realtime_priority}: {error.strerror}; "
            "raise the limit with LimitRTPRIO or ulimit -r"
        ) from error


@contextmanager
def steady_interpreter() -> Iterator[None]:
    """Inside, garbage is only collected by `collect_garbage`, and what exists already is never walked."""
    interval, was_enabled = sys.getswitchinterval(), gc.isenabled()
    # A thread that comes back from the GPU must not wait out Python's default 5 ms behind another.
    sys.setswitchinterval(SWITCH_SECONDS)
    keep_freed_memory()
    gc.collect()
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def garbage_is_due() -> bool:
    return gc.get_count()[0] > GARBAGE_OBJECTS


def collect_garbage() -> None:
    if garbage_is_due():
        gc.collect()
