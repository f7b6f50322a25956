"""Passes a client's WebSocket on to a server, which so does all the checking, and its answers back."""

import asyncio
from contextlib import suppress

from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import CloseCode

from qi_server import wire
from qi_server.websocket import STREAMING

CHECKED_HEADERS = ("authorization", "origin")


async def relay(client: WebSocket, url: str) -> None:
    try:
        server = await connect(
            url,
            additional_headers=[pair for pair in client.headers.items() if pair[0] in CHECKED_HEADERS],
            subprotocols=[STREAMING] if wire.STREAMING in client.scope["subprotocols"] else None,
            compression=None,
            proxy=None,
            ping_interval=None,
            max_size=None,
        )
    except InvalidStatus as refusal:
        body, status = bytes(refusal.response.body), refusal.response.status_code
        await client.send_denial_response(Response(body, status, media_type="text/plain"))
        return
    async with server:
        await client.accept(server.subprotocol)
        await asyncio.gather(_inward(client, server), _outward(server, client))


async def _inward(client: WebSocket, server: ClientConnection) -> None:
    with suppress(ConnectionClosed):
        while (message := await client.receive())["type"] == "websocket.receive":
            await server.send(message["text"] if message.get("bytes") is None else message["bytes"])
    await server.close()


async def _outward(server: ClientConnection, client: WebSocket) -> None:
    with suppress(WebSocketDisconnect):
        with suppress(ConnectionClosed):
            async for message in server:
                await (client.send_text(message) if isinstance(message, str) else client.send_bytes(message))
        was_cut = server.close_code == CloseCode.ABNORMAL_CLOSURE  # That code cannot be sent.
        await client.close(CloseCode.GOING_AWAY if was_cut else server.close_code or CloseCode.GOING_AWAY)
