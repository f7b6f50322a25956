"""Binding the port, and running the transports until told to stop."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager

import uvloop

from qi_models.errors import LoadError
from qi_server.policy import Policy
from qi_server.service import Service
from qi_server.settings import ServerSettings
from qi_server.websocket import WebSocketTransport
from qi_server.wire import keep_freed_memory

log = logging.getLogger(__name__)


@contextmanager
def _port_errors(settings: ServerSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise LoadError(f"cannot listen on {settings.host} port {settings.port}: {reason}") from error


def bind(settings: ServerSettings) -> socket.socket:
    """Done before loading, so that a busy port is found at once. Nothing listens until the model is ready."""
    with _port_errors(settings):
        # IPv4 first: it is what a client given `localhost` or openpi's default address tries.
        family, kind, _, _, address = min(
            socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        )
        bound = socket.socket(family, kind, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    return bound


def _url(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"ws://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"ws://{host}:{port}"


@contextmanager
def serving(policy: Policy, settings: ServerSettings, bound: socket.socket | None = None) -> Iterator[str]:
    """Serves from a thread of its own for as long as the block lasts. Yields the address."""
    bound = bound or bind(settings)
    with _port_errors(settings):
        bound.listen()
    stop: Future[None] = Future()

    async def run() -> None:
        with closing(Service(policy, settings)) as service:
            async with await WebSocketTransport(service).listen(bound):
                await asyncio.wrap_future(stop)

    # The engine's thread must not wait out Python's default 5 ms behind a metrics scrape.
    sys.setswitchinterval(0.0002)
    # A full collection would walk torch's million objects, in the middle of someone's call.
    gc.collect()
    gc.freeze()
    keep_freed_memory()
    url, thread = _url(bound), threading.Thread(target=lambda: uvloop.run(run()), name="qi-loop")
    thread.start()
    try:
        yield url
    finally:
        stop.set_result(None)
        thread.join()
        gc.unfreeze()


def serve_forever(policy: Policy, settings: ServerSettings, bound: socket.socket) -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with serving(policy, settings, bound) as url:
        if not (settings.api_key or ipaddress.ip_address(bound.getsockname()[0]).is_loopback):
            log.warning("Anyone who can reach %s can use this server; set QI_API_KEY", url)
        log.info(
            "Ready at %s: %s in %s on %s",
            url,
            *(policy.metadata[key] for key in ("family", "precision", "device")),
        )
        stop.wait()
