"""A client that asks and waits, as openpi's does.

The caller's own thread reads the socket. A reader thread, as in `websockets.sync`, would have to wake first.
"""

import os
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from select import select
from time import perf_counter
from typing import Any

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from qi_server import wire
from qi_server.client.common import CaFile, Refused, headers, tls_context
from qi_server.framing import MASK_BYTES, apply_mask, frame_header

POLL_SECONDS, NAP_SECONDS, SPIN_SECONDS = 0.25, 1e-4, 1e-3
FD_SETSIZE = 1024
"""`select` takes no higher descriptor, and `poll` no timeout under a millisecond."""


class Connection:
    def __init__(self, stream: socket.socket, protocol: ClientProtocol, poll: bool) -> None:
        self._poll_seconds = (
            min(POLL_SECONDS, stream.gettimeout() or POLL_SECONDS)
            if poll and stream.fileno() < FD_SETSIZE
            else 0
        )
        self._stream, self._protocol, self._packer = stream, protocol, wire.Packer()
        self._frames: deque[Frame] = deque()
        self._last_wait = 0.0
        self.metadata = self._exchange()

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        if self._stream.fileno() < 0:
            raise ConnectionError("the connection is closed")
        with self._packer.pack(observation) as message:
            return self._exchange(message)

    def close(self) -> None:
        with self._stream, suppress(OSError):
            if self._protocol.state is State.OPEN:
                self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
                self._flush()

    def _exchange(self, message: memoryview | None = None) -> dict[str, Any]:
        try:
            if message is not None:
                self._require_open()
                # The library would copy the message once more, to put the header before it.
                mask = os.urandom(MASK_BYTES)
                self._stream.sendall(frame_header(Opcode.BINARY, len(message), mask))
                self._stream.sendall(apply_mask(message, mask))
            frames = [self._next_frame()]
            while not frames[-1].fin:
                frames.append(self._next_frame())
        except BaseException:
            # After a timeout or Ctrl-C, the late reply must not pass for the next observation's.
            self._stream.close()
            raise
        reply = b"".join([frame.data for frame in frames])
        if frames[0].opcode is Opcode.TEXT:
            raise Refused(reply.decode())
        return wire.unpack(reply)

    def _next_frame(self) -> Frame:
        self._flush()
        while not self._frames:
            self._require_open()
            self._poll()
            if data := self._stream.recv(2**16):
                self._protocol.receive_data(data)
            else:
                self._protocol.receive_eof()
            self._frames.extend(
                event
                for event in self._protocol.events_received()
                if isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT)
            )
            self._flush()
        return self._frames.popleft()

    def _poll(self) -> None:
        """Short naps keep the core out of deep sleep, from which it would wake late and with cold caches.

        Around the time at which the last reply came, it does not even nap.
        """
        start = perf_counter()
        while (waited := perf_counter() - start) < self._poll_seconds:
            nap = 0 if abs(waited - self._last_wait) < SPIN_SECONDS else NAP_SECONDS
            if select([self._stream], (), (), nap)[0]:
                break
        self._last_wait = waited

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            self._stream.sendall(data)

    def _require_open(self) -> None:
        if self._protocol.handshake_exc:
            raise ConnectionError(self._protocol.handshake_exc)
        if self._protocol.state in (State.CLOSING, State.CLOSED):
            raise ConnectionError(
                f"the server closed the connection: {self._protocol.close_rcvd or 'no reason'}"
            )


@contextmanager
def connect(
    url: str,
    api_key: str | None = None,
    timeout: float | None = None,
    ca_file: CaFile = None,
    poll: bool = True,
) -> Iterator[Connection]:
    """`timeout` is the longest silence to wait out, in seconds. `poll` trades CPU time for latency."""
    uri, tls = parse_uri(url), tls_context(url, ca_file)
    protocol = ClientProtocol(uri)
    request = protocol.connect()
    request.headers.update(headers(api_key))
    protocol.send_request(request)
    wire.keep_freed_memory()
    with socket.create_connection((uri.host, uri.port), timeout) as plain:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        stream = tls.wrap_socket(plain, server_hostname=uri.host) if tls else plain
        with closing(Connection(stream, protocol, poll)) as connection:
            yield connection
