"""Running the transports until told to stop."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import uvloop

from qi_server import realtime, systemd
from qi_server.access import Port, bind, port_errors
from qi_server.policy import Policy
from qi_server.recorder import recording_calls
from qi_server.service import Service
from qi_server.settings import ServerSettings
from qi_server.websocket import WebSocketTransport

CLOSE_SECONDS = 1.0


@contextmanager
def serving(policy: Policy, settings: ServerSettings, port: Port | None = None) -> Iterator[str]:
    """Serves from a thread of its own for as long as the block lasts. Yields the address."""
    port = port or bind(settings)
    started: Future[None] = Future()
    stop: Future[None] = Future()

    def run() -> None:
        try:
            realtime.raise_priority(settings)
            uvloop.run(_serve(policy, settings, port, started, stop))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    url, thread = port.url, threading.Thread(target=run, name="qi-loop")
    with port.socket, recording_calls(policy, settings), realtime.steady_interpreter():
        with port_errors(settings):
            port.socket.listen()
        thread.start()
        try:
            started.result()
            yield url
        finally:
            stop.set_result(None)
            thread.join()


async def _serve(
    policy: Policy, settings: ServerSettings, port: Port, started: Future[None], stop: Future[None]
) -> None:
    service = Service(policy, settings)
    server = await WebSocketTransport(service).listen(port)
    chores = asyncio.gather(service.watch(), systemd.feed_watchdog(service.is_ready))
    started.set_result(None)
    await asyncio.wrap_future(stop)
    await service.scheduler.stop()
    await asyncio.to_thread(service.frames.stop)
    server.close()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(server.wait_closed(), CLOSE_SECONDS)
    chores.cancel()
    with suppress(asyncio.CancelledError):
        await chores
