"""The streaming protocol, message by message."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.typing import Subprotocol

from qi_server import wire
from qi_server.client.common import CaFile, headers, tls_context

SILENCE_SECONDS = 5
"""The server answers pings while it computes, so one that does not is gone."""


def pack_observation(id: int, observation: Mapping[str, Any], **options: float | None) -> bytes:
    return wire.pack({"type": "observe", "id": id, "observation": observation, **options})


def pack_reset(seed: int | None) -> bytes:
    return wire.pack({"type": "reset", "seed": seed})


class Stream:
    """Each method raises `ConnectionError` once the connection is lost."""

    metadata: dict[str, Any]

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def observe(
        self,
        id: int,
        observation: Mapping[str, Any],
        deadline_ms: float | None = None,
        age_ms: float | None = None,
        tick: int | None = None,
        frames: bool = False,
    ) -> None:
        options = {"deadline_ms": deadline_ms, "age_ms": age_ms, "tick": tick, "frames": frames or None}
        await self.send(pack_observation(id, observation, **options))

    async def reset(self, seed: int | None = None) -> None:
        await self.send(pack_reset(seed))

    async def send(self, message: bytes) -> None:
        with _connection_errors():
            await self._connection.send(message)

    async def receive(self) -> dict[str, Any]:
        with _connection_errors():
            return wire.unpack(await self._connection.recv())


@asynccontextmanager
async def open_stream(url: str, api_key: str | None = None, ca_file: CaFile = None) -> AsyncIterator[Stream]:
    wire.keep_freed_memory()
    with _connection_errors():
        connection = await connect(
            url,
            ssl=tls_context(url, ca_file),
            additional_headers=headers(api_key),
            subprotocols=[Subprotocol(wire.STREAMING)],
            compression=None,
            proxy=None,
            open_timeout=SILENCE_SECONDS,
            ping_interval=SILENCE_SECONDS,
            ping_timeout=SILENCE_SECONDS,
            close_timeout=1,
        )
    try:
        if connection.subprotocol != wire.STREAMING:
            raise ConnectionError(f"{url} does not speak {wire.STREAMING}")
        stream = Stream(connection)
        stream.metadata = await stream.receive()
        yield stream
    finally:
        await connection.close()


@contextmanager
def _connection_errors() -> Iterator[None]:
    try:
        yield
    except (ConnectionClosed, InvalidHandshake) as error:
        raise ConnectionError(str(error)) from error
