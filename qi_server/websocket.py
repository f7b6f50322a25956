"""openpi's WebSocket protocol, with the health and metrics pages on the same port."""

import socket
from http import HTTPStatus
from time import perf_counter

from prometheus_client import CONTENT_TYPE_LATEST
from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.service import InferenceFailed, Service


class WebSocketTransport:
    def __init__(self, service: Service) -> None:
        self.service, self.metrics = service, service.metrics

    async def listen(self, bound: socket.socket) -> Server:
        return await serve(
            self._converse,
            sock=bound,
            process_request=self._answer_http,
            compression=None,
            max_size=self.service.settings.max_message_mb * 10**6,
            max_queue=2,
            # A controller may hold its interpreter for long between calls, and is no less alive for it.
            ping_timeout=None,
            close_timeout=2,
            server_header=None,
        )

    def _answer_http(self, connection: ServerConnection, request: Request) -> Response | None:
        path = request.path.partition("?")[0]
        if path == "/healthz" or (path == "/readyz" and self.service.ready):
            return connection.respond(HTTPStatus.OK, "OK\n")
        if path == "/readyz":
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "The last inference failed\n")
        if path == "/metrics":
            response = connection.respond(HTTPStatus.OK, self.metrics.render())
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = CONTENT_TYPE_LATEST
            return response
        if "Upgrade" not in request.headers:
            return connection.respond(
                HTTPStatus.NOT_FOUND, "Qi serves WebSocket, /healthz, /readyz and /metrics\n"
            )
        if not self.service.admits(request.headers.get_all("Authorization")):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        with self.metrics.clients.track_inprogress():
            try:
                await connection.send(wire.pack(self.service.policy.metadata))
                previous: dict[str, float] = {}
                async for message in connection:
                    previous = await self._answer(connection, message, previous)
            except ConnectionClosed as closed:
                if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                    self.metrics.requests.inc()
                    self.metrics.errors["too_large"].inc()

    async def _answer(
        self, connection: ServerConnection, message: str | bytes, previous: dict[str, float]
    ) -> dict[str, float]:
        """Returns the timing that the next reply reports of this one."""
        received = perf_counter()
        self.metrics.requests.inc()
        try:
            if isinstance(message, str):
                raise RequestError("got a text frame, expected a binary one holding msgpack", "malformed")
            observation = wire.unpack(message)
            decoded = perf_counter()
            reply, waited = await self.service.infer(observation)
        except (RequestError, InferenceFailed) as error:
            self.metrics.errors[getattr(error, "cause", "internal")].inc()
            await connection.send(str(error))
            return previous
        await connection.send(
            wire.pack(reply | {"server_timing": {"infer_ms": 1e3 * (perf_counter() - decoded), **previous}})
        )
        total, timing = perf_counter() - received, reply["policy_timing"]
        self.metrics.observe(
            decode=decoded - received,
            queue=waited,
            preprocess=timing["preprocess_ms"] / 1e3,
            gpu=timing["infer_ms"] / 1e3,
            postprocess=timing["postprocess_ms"] / 1e3,
            total=total,
        )
        return {"prev_total_ms": 1e3 * total}
