"""Running the transports until told to stop."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

import uvloop

from qi_server import realtime, systemd, websocket
from qi_server.access import WEBSOCKET, Port, bind, port_errors
from qi_server.policy import Policy
from qi_server.recorder import recording_calls
from qi_server.service import Service
from qi_server.settings import ServerSettings
from qi_server.transports import load_transports


@contextmanager
def serving(policy: Policy, settings: ServerSettings, ports: dict[str, Port] | None = None) -> Iterator[str]:
    """Serves from a thread of its own for as long as the block lasts. Yields the WebSocket's URL."""
    ports = ports or bind(settings)
    started: Future[None] = Future()
    stop: Future[None] = Future()

    def run() -> None:
        try:
            realtime.raise_priority(settings)
            uvloop.run(_serve(policy, settings, ports, started, stop))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    url, thread = ports[WEBSOCKET].url, threading.Thread(target=run, name="qi-loop")
    load_transports(settings.other_ports)  # Now, so that the garbage collector never walks them.
    with ExitStack() as sockets, recording_calls(policy, settings), realtime.steady_interpreter():
        for port in ports.values():
            with port_errors(settings.host, sockets.enter_context(port.socket).getsockname()[1]):
                port.socket.listen()
        thread.start()
        try:
            started.result()
            yield url
        finally:
            stop.set_result(None)
            thread.join()


async def _serve(
    policy: Policy,
    settings: ServerSettings,
    ports: dict[str, Port],
    started: Future[None],
    stop: Future[None],
) -> None:
    service = Service(policy, settings)
    listeners = {WEBSOCKET: websocket.listen} | load_transports(settings.other_ports)
    async with AsyncExitStack() as transports:
        try:
            for name, listen in listeners.items():
                await transports.enter_async_context(listen(service, ports[name]))
            chores = asyncio.gather(service.watch(), systemd.feed_watchdog(service.is_ready))
            started.set_result(None)
            await asyncio.wrap_future(stop)
        finally:
            await service.scheduler.stop()
            await asyncio.to_thread(service.frames.stop)
    chores.cancel()
    with suppress(asyncio.CancelledError):
        await chores
