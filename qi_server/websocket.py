"""The port: who gets a WebSocket, which protocol it speaks, and the health and metrics pages."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.typing import Subprotocol

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.access import CLOSE_SECONDS, Port
from qi_server.asking import answer_in_turn
from qi_server.receiving import FrameReceiver
from qi_server.sending import send_now
from qi_server.service import Service
from qi_server.streaming import Stream

STREAMING = Subprotocol(wire.STREAMING)
STATUSES = {
    "origin": HTTPStatus.FORBIDDEN,
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "too_many_connections": HTTPStatus.SERVICE_UNAVAILABLE,
}


@asynccontextmanager
async def listen(service: Service, port: Port) -> AsyncIterator[None]:
    server = await WebSocketTransport(service).start(port)
    try:
        yield
    finally:
        server.close()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(server.wait_closed(), CLOSE_SECONDS)


class WebSocketTransport:
    def __init__(self, service: Service) -> None:
        self.service, self.metrics = service, service.metrics
        self._max_bytes, self._greeting = service.settings.max_message_bytes, wire.pack(service.metadata)

    async def start(self, port: Port) -> Server:
        return await serve(
            self._converse,
            sock=port.socket,
            ssl=port.tls,
            process_request=self._answer_http,
            select_subprotocol=_select_subprotocol,
            compression=None,
            max_size=self._max_bytes,
            max_queue=2,
            # A controller may hold its interpreter for long between calls, and is no less alive for it.
            ping_timeout=None,
            close_timeout=2,
            server_header=None,
        )

    async def _answer_http(self, connection: ServerConnection, request: Request) -> Response | None:
        path = request.path.partition("?")[0]
        if path == "/readyz" and (problem := self.service.health.problem()):
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n")
        if path in ("/healthz", "/readyz"):
            return connection.respond(HTTPStatus.OK, "OK\n")
        if path == "/metrics":
            response = connection.respond(HTTPStatus.OK, await self.metrics.page())
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = CONTENT_TYPE_LATEST
            return response
        if "Upgrade" not in request.headers:
            return connection.respond(
                HTTPStatus.NOT_FOUND, "Qi serves WebSocket, /healthz, /readyz and /metrics\n"
            )
        if refusal := self.service.admit(*map(request.headers.get_all, ("Authorization", "Origin"))):
            return connection.respond(STATUSES[refusal.cause], f"{refusal.message}\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        with self.service.client():
            FrameReceiver(connection, self._max_bytes)
            try:
                await connection.send(self._greeting)
                if connection.subprotocol == STREAMING:
                    await self._stream(connection)
                else:
                    await answer_in_turn(self.service, connection)
            except ConnectionClosed as closed:
                if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                    self.service.refuse(RequestError(closed.sent.reason, "too_large"))

    async def _stream(self, connection: ServerConnection) -> None:
        with Stream(
            self.service, lambda answer: send_now(connection, wire.pack(answer), self.metrics)
        ) as stream:
            async for message in connection:
                stream.read(partial(wire.unpack, message))
                await asyncio.sleep(0)  # Messages that have piled up must not keep the loop from others.


def _select_subprotocol(_: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return STREAMING if STREAMING in offered else None
