"""Reads a WebSocket's frames straight into a buffer of their size, sparing an observation three copies.

That is for the usual frame, a whole binary message. At the first of another kind, or one that breaks a rule,
the connection goes back to the websockets library for good.
"""

import asyncio
from collections.abc import Generator, Iterator

import numpy as np
from websockets.asyncio.server import ServerConnection
from websockets.frames import Frame, Opcode

from qi_server.framing import FINAL, LENGTH_BYTES, MASK_BYTES, MASKED, apply_mask

PINGS = (FINAL | Opcode.PING, FINAL | Opcode.PONG)


class FrameReceiver(asyncio.BufferedProtocol):
    def __init__(self, connection: ServerConnection, max_bytes: int) -> None:
        """Takes over the connection's transport, between two frames. Messages still come from `recv`."""
        self._connection, self._max_bytes = connection, max_bytes
        self._gaps = self._read_frames()
        self._gap = next(self._gaps)
        connection.transport.set_protocol(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._gap

    def buffer_updated(self, nbytes: int) -> None:
        self._gap = self._gap[nbytes:] or next(self._gaps)

    def eof_received(self) -> None:
        self._connection.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        del self._gaps, self._gap  # Frees half a message now, not when garbage is collected.
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _read_frames(self) -> Iterator[memoryview]:
        """Yields each buffer that is to be filled."""
        while True:
            kind, size = head = yield from _read(2)
            if not size & MASKED:
                break
            size -= MASKED
            rest = yield from _read(LENGTH_BYTES.get(size, 0) + MASK_BYTES)
            if kind in PINGS and size not in LENGTH_BYTES:
                self._connection.data_received(b"".join([head, rest, (yield from _read(size))]))
                continue
            if size in LENGTH_BYTES:
                size = int.from_bytes(rest[:-MASK_BYTES], "big")
            if kind != FINAL | Opcode.BINARY or size > self._max_bytes:
                head = memoryview(b"".join([head, rest]))
                break
            data = apply_mask((yield from _read(size)), bytes(rest[-MASK_BYTES:]))
            self._connection.process_event(Frame(Opcode.BINARY, data))
            del data
        self._connection.transport.set_protocol(self._connection)
        self._connection.data_received(bytes(head))
        yield head


def _read(size: int) -> Generator[memoryview, None, memoryview]:
    buffer = np.empty(size, np.uint8).data
    if size:
        yield buffer
    return buffer
