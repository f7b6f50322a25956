"""A client that asks and waits, as openpi's does. It needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as open_websocket

from qi_server import wire


class Refused(RuntimeError):
    """The server answered with a reason instead of actions."""


class Connection:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self.metadata = self._receive()

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        self._socket.send(wire.pack(observation))
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        message = self._socket.recv()
        if isinstance(message, str):
            raise Refused(message)
        return wire.unpack(message)


@contextmanager
def connect(url: str, api_key: str | None = None) -> Iterator[Connection]:
    headers = {"Authorization": f"Api-Key {api_key}"} if api_key else None
    with open_websocket(url, additional_headers=headers, compression=None, proxy=None) as socket:
        yield Connection(socket)
