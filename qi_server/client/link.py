"""A stream that is opened again whenever it is lost."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from time import perf_counter
from typing import Any

from qi_server.client.stream import Stream

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25


class Link:
    """It runs on an event loop. `send` and `events` may be used from another thread."""

    def __init__(self, open: Callable[[], AbstractAsyncContextManager[Stream]]) -> None:
        self.events: deque[tuple[dict[str, Any], float]] = deque()
        """The server's messages, and those of type `connected` and `lost`, each with its time."""
        self._open = open
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()

    async def start(self) -> dict[str, Any]:
        """Returns the server's metadata. The first try is not repeated, so a wrong address or key shows."""
        self._loop = asyncio.get_running_loop()
        self._first: asyncio.Future[dict[str, Any]] = self._loop.create_future()
        self._task = asyncio.create_task(self._keep_open())
        try:
            return await asyncio.shield(self._first)
        except asyncio.CancelledError:
            self._task.cancel()
            raise

    async def stop(self) -> None:
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    def send(self, message: bytes) -> None:
        self._loop.call_soon_threadsafe(lambda: self._outbox.put_nowait(message))

    async def _keep_open(self) -> None:
        told = None
        while True:
            try:
                async with self._open() as stream:
                    told = None
                    await self._converse(stream)
            except Exception as error:
                if not self._first.done():
                    self._first.set_exception(error)
                    return
                if told != (reason := str(error) or type(error).__name__):
                    log.warning("No connection to the server, trying again: %s", told := reason)
            await asyncio.sleep(RETRY_SECONDS)

    async def _converse(self, stream: Stream) -> None:
        self._outbox = asyncio.Queue()  # What was meant for the last connection is old by now.
        self._tell({"type": "connected", "metadata": stream.metadata})
        if not self._first.done():
            self._first.set_result(stream.metadata)
        sender = asyncio.create_task(self._forward(stream))
        try:
            while True:
                self._tell(await stream.receive())
        finally:
            sender.cancel()
            self._tell({"type": "lost"})

    async def _forward(self, stream: Stream) -> None:
        with suppress(ConnectionError):
            while True:
                await stream.send(await self._outbox.get())

    def _tell(self, event: dict[str, Any]) -> None:
        self.events.append((event, perf_counter()))
