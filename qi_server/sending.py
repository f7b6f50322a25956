"""Sending an answer at once, from a callback on the event loop."""

from websockets.asyncio.server import ServerConnection
from websockets.frames import Opcode
from websockets.protocol import State

from qi_server.framing import frame_header
from qi_server.metrics import Metrics

MAX_UNREAD_BYTES = 10**6


def send_now(connection: ServerConnection, message: str | bytes, metrics: Metrics) -> None:
    """Never waits. Were reading to pause for a slow reader, old observations would arrive as new."""
    transport = connection.transport
    if transport.is_closing() or connection.protocol.state is not State.OPEN:
        return
    opcode, data = (Opcode.TEXT, message.encode()) if isinstance(message, str) else (Opcode.BINARY, message)
    transport.write(frame_header(opcode, len(data)) + data)
    if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        metrics.errors["slow_reader"].inc()
        transport.abort()
