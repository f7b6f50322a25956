"""The port: who gets a WebSocket, which protocol it speaks, and the health and metrics pages."""

from collections.abc import Sequence
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.typing import Subprotocol

from qi_server import wire
from qi_server.access import Port, has_key
from qi_server.asking import answer_in_turn
from qi_server.receiving import FrameReceiver
from qi_server.service import Service
from qi_server.streaming import Stream

STREAMING = Subprotocol(wire.STREAMING)


class WebSocketTransport:
    def __init__(self, service: Service) -> None:
        self.service, self.settings, self.metrics = service, service.settings, service.metrics
        self._max_bytes = self.settings.max_message_mb * 10**6
        self._greeting = wire.pack(service.policy.metadata | {"max_message_bytes": self._max_bytes})

    async def listen(self, port: Port) -> Server:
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
        return self._refuse(connection, request)

    def _refuse(self, connection: ServerConnection, request: Request) -> Response | None:
        # Qi serves no page, so every page is from another origin, whatever its name resolves to.
        if set(request.headers.get_all("Origin")) - set(self.settings.allowed_origins):
            cause, status, text = "origin", HTTPStatus.FORBIDDEN, "This Origin is not in allowed_origins"
        elif not has_key(request.headers.get_all("Authorization"), self.settings):
            cause, status = "unauthorized", HTTPStatus.UNAUTHORIZED
            text = "Send the header Authorization: Api-Key KEY"
        elif len(connection.server.connections) >= self.settings.max_connections:
            cause, status = "too_many_connections", HTTPStatus.SERVICE_UNAVAILABLE
            text = f"The server has its {self.settings.max_connections} connections; see max_connections"
        else:
            return None
        self.metrics.errors[cause].inc()
        return connection.respond(status, f"{text}\n")

    async def _converse(self, connection: ServerConnection) -> None:
        with self.metrics.clients.track_inprogress():
            FrameReceiver(connection, self._max_bytes)
            try:
                await connection.send(self._greeting)
                if connection.subprotocol == STREAMING:
                    await Stream(self.service, connection).run()
                else:
                    await answer_in_turn(self.service, connection)
            except ConnectionClosed as closed:
                if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                    self.metrics.requests.inc()
                    self.metrics.errors["too_large"].inc()


def _select_subprotocol(_: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return STREAMING if STREAMING in offered else None
