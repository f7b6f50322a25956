"""Sending an answer at once, from a callback on the event loop."""

from websockets.asyncio.server import ServerConnection, broadcast

from qi_server.metrics import Metrics

MAX_UNREAD_BYTES = 10**6


def send_now(connection: ServerConnection, message: str | bytes, metrics: Metrics) -> None:
    """Never waits. Were reading to pause for a slow reader, old observations would arrive as new."""
    transport = connection.transport
    if transport.is_closing():
        return
    broadcast((connection,), message)
    if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
        metrics.errors["slow_reader"].inc()
        transport.abort()
