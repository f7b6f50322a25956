"""GR00T's ZeroMQ client, as N1.5, N1.6 and N1.7 speak it. Each gets its answer in the form that it sent."""

import asyncio
import io
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zmq
import zmq.asyncio

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Floats
from qi_server import wire
from qi_server.access import CLOSE_SECONDS, Port
from qi_server.fields import describe
from qi_server.jobs import Refusal, Session
from qi_server.service import Service
from qi_server.transports.modalities import Modalities

NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([!-~]{1,9})', 'fortran_order': (True|False), "
    rb"'shape': \(([0-9, ]{0,99})\), \} {0,99}\n",
    re.DOTALL,
)


@asynccontextmanager
async def listen(service: Service, port: Port) -> AsyncIterator[None]:
    endpoints, replies = Endpoints(service), set[asyncio.Task[None]]()

    async def reply(route: list[zmq.Frame], message: zmq.Frame) -> None:
        await socket.send_multipart([*route, await endpoints.call(route[0].bytes, message.buffer)])

    async def receive() -> None:
        while True:
            *route, message = await socket.recv_multipart(copy=False)
            replies.add(task := asyncio.create_task(reply(route, message)))
            task.add_done_callback(replies.discard)
            await asyncio.sleep(0)  # Messages that have piled up must not keep the loop from others.

    with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.maxmsgsize, socket.rcvhwm, socket.sndhwm = service.settings.max_message_bytes, 2, 16
        socket.linger, socket.tcp_keepalive = int(1e3 * CLOSE_SECONDS), 1
        address = port.release()
        socket.ipv6 = address.startswith("[")
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise LoadError(f"cannot listen on {address}: {error.strerror}") from error
        receiver = asyncio.create_task(receive())
        try:
            yield
        finally:
            receiver.cancel()
            await asyncio.gather(*replies)


class Call(NamedTuple):
    fields: dict[Any, Any]
    is_npy: bool
    """Its arrays were .npy files, as before N1.7."""


class Endpoints:
    def __init__(self, service: Service) -> None:
        self._service, self._modalities = service, Modalities(service.policy, service.settings)
        self._sessions: dict[bytes, list[Session]] = {}
        """For each row of a client's batch. ZeroMQ does not tell when one leaves, so the oldest give way."""

    async def call(self, client: bytes, data: memoryview) -> bytes:
        service, is_npy = self._service, False
        try:
            fields, is_npy = read_call(data)
            token = fields.get("api_token")
            answer = service.admit([f"Bearer {token}"] if isinstance(token, str) else [])
            if answer and answer.cause == "unauthorized":
                answer = answer._replace(message="api_token: the key is missing or wrong")
            if not answer:
                with service.client():
                    answer = await self._dispatch(
                        client, fields.get("endpoint", "get_action"), fields.get("data")
                    )
        except RequestError as error:
            answer = service.refuse(error)
        reply = {"error": answer.message} if isinstance(answer, Refusal) else answer
        return msgpack.packb(reply, default=_to_npy if is_npy else _to_msgpack_numpy)

    async def _dispatch(self, client: bytes, endpoint: Any, data: Any) -> Any:
        match endpoint if isinstance(endpoint, str) else None:
            case "get_action":
                return await self._get_action(client, data)
            case "get_modality_config":
                return self._modalities.config()
            case "reset":
                self._sessions.pop(client, None)
                return {}
            case "ping":
                return {"status": "ok", "message": "Qi is running"}
            case "kill":
                return {"status": "ignored", "message": "Qi does not stop at a client's word"}
        raise RequestError("endpoint: expected get_action, get_modality_config, reset or ping", "malformed")

    async def _get_action(self, client: bytes, data: Any) -> Any:
        batch = self._modalities.read(data)
        sessions = self._sessions[client] = self._sessions.pop(client, [])
        sessions += [self._service.new_session() for _ in range(len(sessions), batch.size)]
        if len(self._sessions) > self._service.settings.max_connections:
            del self._sessions[next(iter(self._sessions))]
        chunks = []
        for row, session in enumerate(sessions[: batch.size]):
            outcome = await self._service.answer(session, partial(self._modalities.observation, batch, row))
            if isinstance(outcome, Refusal):
                return outcome
            chunks.append(outcome)
        actions = self._modalities.actions(batch, np.array([chunk.actions for chunk in chunks], np.float32))
        info = {"weights_version": [chunk.weights_version for chunk in chunks]}
        return [actions, info] if batch.has_options else actions


def read_call(data: bytes | memoryview) -> Call:
    is_npy = False

    def read_map(fields: dict[Any, Any]) -> Any:
        nonlocal is_npy
        if "__ndarray_class__" in fields:
            is_npy = True
            return _from_npy(fields.get("as_npy"))
        if b"nd" in fields:
            return wire.read_array(fields.get(b"type"), fields.get(b"data"), fields.get(b"shape", []))
        return fields

    if not isinstance(fields := wire.unpack(data, read_map), dict):
        raise RequestError(f"the message: got {describe(fields)}, expected a map", "malformed")
    return Call(fields, is_npy)


def _from_npy(file: Any) -> Any:
    if not (isinstance(file, bytes) and (header := NPY_HEADER.match(file))):
        return wire.Fault("got an array that is no .npy file of plain numbers")
    shape = [int(length) for length in re.findall(rb"[0-9]+", header[3])]
    return wire.read_array(header[1].decode(), memoryview(file)[header.end() :], shape, header[2] == b"True")


def _to_npy(array: Floats) -> dict[str, Any]:
    np.save(file := io.BytesIO(), array)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def _to_msgpack_numpy(array: Floats) -> dict[bytes, Any]:
    return {
        b"nd": True,
        b"type": array.dtype.str,
        b"kind": b"",
        b"shape": array.shape,
        b"data": array.tobytes(),
    }
