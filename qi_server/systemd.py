"""Telling systemd how the daemon is doing, as sd_notify(3) describes. Outside a unit, nothing is sent."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 600
"""How long loading may go without progress. A GPU that hangs while loading must end in a restart too."""
PINGS_PER_TIMEOUT = 4


def loading(stage: str, done: int = 0, total: int = 1) -> None:
    """Extends the start timeout. It takes what a progress `Report` takes."""
    _notify(EXTEND_TIMEOUT_USEC=PATIENCE_SECONDS * 10**6, STATUS=f"{stage} ({done}/{total})")


def ready(status: str) -> None:
    _notify(READY=1, STATUS=status)


def stopping() -> None:
    _notify(STOPPING=1, STATUS="Stopping")


async def feed_watchdog(healthy: Callable[[], bool]) -> None:
    """Pings while `healthy()`, until cancelled. On the serving loop, it also falls silent if that hangs."""
    timeout = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6
    if not timeout or int(os.environ.get("WATCHDOG_PID") or os.getpid()) != os.getpid():
        return
    while True:
        if healthy():
            _notify(WATCHDOG=1)
        await asyncio.sleep(timeout / PINGS_PER_TIMEOUT)


def _notify(**fields: object) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    # A line break in a value would start another field.
    message = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.connect("\0" + address[1:] if address.startswith("@") else address)
            sender.send(message.encode(errors="replace"))
    except OSError as error:
        log.warning("Cannot notify systemd at %s: %s", address, error)
