"""Progress on standard error: a bar on a terminal, a line for each stage in a log."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

log = logging.getLogger(__name__)

Report = Callable[[str, int, int], None]
"""Told what is being done, and how many parts of how many are finished."""


@contextmanager
def show_progress(also: Report | None = None) -> Iterator[Report]:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=None)

        def report(stage: str, done: int, total: int) -> None:
            if not bar.tasks:
                raise CancelledError  # After Ctrl-C, this ends work that runs in another thread.
            if also:
                also(stage, done, total)
            is_new = stage != bar.tasks[0].description
            if is_new and not console.is_terminal:
                log.info("%s", stage)
            bar.update(task, description=stage, completed=done, total=total, refresh=is_new)

        try:
            yield report
        finally:
            bar.remove_task(task)
