"""HTTP: one observation a request, as JSON or as the WebSocket's msgpack."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.access import CLOSE_SECONDS, DEAD_PEER_MS, Port
from qi_server.jobs import Refusal
from qi_server.service import Service

JSON, MSGPACK = "application/json", "application/msgpack"
STATUSES = {
    "malformed": HTTPStatus.BAD_REQUEST,
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "origin": HTTPStatus.FORBIDDEN,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "missing_input": HTTPStatus.UNPROCESSABLE_ENTITY,
    "invalid_input": HTTPStatus.UNPROCESSABLE_ENTITY,
    "delay_too_long": HTTPStatus.UNPROCESSABLE_ENTITY,
    "invalid_output": HTTPStatus.INTERNAL_SERVER_ERROR,
    "internal": HTTPStatus.INTERNAL_SERVER_ERROR,
    "too_many_connections": HTTPStatus.SERVICE_UNAVAILABLE,
    "unavailable": HTTPStatus.SERVICE_UNAVAILABLE,
}


@asynccontextmanager
async def listen(service: Service, port: Port) -> AsyncIterator[None]:
    rest = Rest(service)
    app = web.Application(middlewares=[rest.admit])
    app.router.add_post("/v1/infer", rest.infer)
    app.router.add_get("/v1/model", rest.model)
    app.router.add_get("/openapi.json", rest.openapi)
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=CLOSE_SECONDS, auto_decompress=False
    )
    await runner.setup()
    try:
        await web.SockSite(runner, port.socket, ssl_context=port.tls).start()
        yield
    finally:
        await runner.cleanup()


class Rest:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._document = Path(__file__).with_name("openapi.json").read_bytes()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers
        if refusal := self._service.admit(headers.getall("Authorization", []), headers.getall("Origin", [])):
            return _refuse(refusal)
        with self._service.client():
            return await handler(request)

    async def openapi(self, _: web.Request) -> web.Response:
        return web.Response(body=self._document, content_type=JSON)

    async def model(self, _: web.Request) -> web.Response:
        return web.Response(body=to_json(self._service.metadata, inf_nan_mode="null"), content_type=JSON)

    async def infer(self, request: web.Request) -> web.Response:
        service, kind = self._service, request.content_type
        if kind not in (JSON, MSGPACK) or "Content-Encoding" in request.headers:
            error = RequestError(f"Content-Type: expected {JSON} or {MSGPACK}, not compressed", "malformed")
            return _refuse(service.refuse(error), HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        try:
            body = await self._read(request)
        except RequestError as error:
            return _refuse(service.refuse(error))
        read = partial(read_json, cameras=service.policy.reader.camera_keys) if kind == JSON else wire.unpack
        outcome = await service.answer_once(partial(read, body))
        if isinstance(outcome, Refusal):
            return _refuse(outcome)
        if kind == MSGPACK:
            return web.Response(body=wire.pack(outcome.reply()), content_type=MSGPACK)
        reply = outcome.reply() | {"actions": outcome.actions.tolist()}
        return web.Response(body=to_json(reply), content_type=JSON)

    async def _read(self, request: web.Request) -> bytes:
        limit, seconds = self._service.settings.max_message_bytes, DEAD_PEER_MS / 1e3
        pieces: list[bytes] = []
        size = 0
        try:
            while max(size, request.content_length or 0) <= limit:
                if request.content.at_eof():
                    return b"".join(pieces)
                # Only a read that has to wait pays for a timer.
                piece = request.content.read_nowait() or await asyncio.wait_for(
                    request.content.readany(), seconds
                )
                pieces.append(piece)
                size += len(piece)
        except (asyncio.TimeoutError, web.RequestPayloadError):
            raise RequestError("the body is broken, or stopped coming", "malformed") from None
        raise RequestError(f"the body is over the limit of {limit} bytes", "too_large")


def read_json(body: bytes, cameras: Collection[str]) -> Any:
    """A camera's text is a JPEG or PNG in base64."""
    if sum(map(body.count, (b",", b"[", b"{"))) > wire.MAX_ITEMS:
        raise RequestError(f"the body has over {wire.MAX_ITEMS} items; send frames in base64", "too_large")
    try:
        # Not strict, so that base64 may keep the line breaks that its command writes.
        observation = json.loads(body, strict=False)
    except RecursionError:
        raise RequestError("the body is nested too deeply", "too_large") from None
    except ValueError as error:
        raise RequestError(f"the body cannot be read as JSON: {error!s:.200}", "malformed") from None
    if isinstance(observation, dict):
        nested = [(f"{key}/", value) for key, value in observation.items() if isinstance(value, dict)]
        for prefix, fields in [("", observation), *nested]:
            for key, value in fields.items():
                if prefix + key in cameras and isinstance(value, str):
                    fields[key] = _from_base64(prefix + key, value)
    return observation


def _from_base64(key: str, text: str) -> bytes:
    try:
        return base64.b64decode(text.partition(",")[2] if text.startswith("data:") else text)
    except ValueError:
        raise RequestError(f"{key}: got text that is not base64") from None


def _refuse(refusal: Refusal, status: HTTPStatus | None = None) -> web.Response:
    challenge = {"WWW-Authenticate": "Bearer"} if refusal.cause == "unauthorized" else None
    return web.json_response(refusal._asdict(), status=status or STATUSES[refusal.cause], headers=challenge)
