"""Qi's own gRPC service, `qi.proto`, with the standard health service and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from pydantic_core import to_json

from qi_models.errors import RequestError
from qi_models.interface import Floats
from qi_server.access import Port
from qi_server.jobs import Refusal
from qi_server.sending import MAX_UNREAD_BYTES
from qi_server.service import WATCH_SECONDS, Service
from qi_server.streaming import Stream
from qi_server.transports.rpc import Context, abort, compile_proto, grpc_server, parse
from qi_server.wire import MAX_ITEMS

NAME = "qi.v1.Policy"
proto = compile_proto("qi")


@asynccontextmanager
async def listen(service: Service, port: Port) -> AsyncIterator[None]:
    policy, checks = PolicyService(service), health.aio.HealthServicer()
    # All are declared as streams, which look the same on the wire, so that the key is checked before reading.
    methods: dict[str, Any] = {
        "Describe": grpc.stream_unary_rpc_method_handler(partial(policy.admit, policy.describe)),
        "Infer": grpc.stream_unary_rpc_method_handler(partial(policy.admit, policy.infer)),
        "Stream": grpc.stream_stream_rpc_method_handler(partial(policy.admit, policy.stream)),
    }

    async def report_health() -> None:
        states = health_pb2.HealthCheckResponse
        while True:
            for name in ("", NAME):
                await checks.set(name, states.SERVING if service.is_ready() else states.NOT_SERVING)
            await asyncio.sleep(WATCH_SECONDS)

    async with grpc_server(service.settings, port, NAME, methods) as server:
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection((NAME, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        reporter = asyncio.create_task(report_health())
        try:
            await server.start()
            yield
        finally:
            reporter.cancel()


class PolicyService:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def admit(self, method: Callable[[Context], Awaitable[Any]], _: object, context: Context) -> Any:
        keys = [value for name, value in context.invocation_metadata() if name == "authorization"]
        if refusal := self._service.admit(keys):
            await abort(context, refusal)
        with self._service.client():
            return await method(context)

    async def describe(self, context: Context) -> bytes:
        await context.read()
        metadata = self._service.metadata
        typed = {name: metadata[name] for name in proto.Model.DESCRIPTOR.fields_by_name if name in metadata}
        return proto.Model(**typed, metadata_json=to_json(metadata, inf_nan_mode="null")).SerializeToString()

    async def infer(self, context: Context) -> bytes:
        if not isinstance(data := await context.read(), bytes):
            await abort(context, self._service.refuse(RequestError("no whole message came", "malformed")))
        outcome = await self._service.answer_once(lambda: read_fields(parse(proto.Observation, data)))
        if isinstance(outcome, Refusal):
            await abort(context, outcome)
        fields = outcome.reply() | {"actions": _matrix(outcome.actions)}
        return proto.Chunk(timing=fields.pop("policy_timing"), **fields).SerializeToString()

    async def stream(self, context: Context) -> None:
        outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        unread, is_cut_off = 0, False

        def send(message: Mapping[str, Any]) -> None:
            nonlocal unread, is_cut_off
            if unread > MAX_UNREAD_BYTES and not is_cut_off:
                is_cut_off = True
                self._service.metrics.errors["slow_reader"].inc()
            outbox.put_nowait(data := _answer(**message))
            unread += len(data)

        async def read() -> None:
            with Stream(self._service, send) as stream:
                while not is_cut_off and isinstance(data := await context.read(), bytes):
                    stream.read(partial(read_request, data))
                await stream.answered()

        reading = asyncio.create_task(read())
        reading.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (data := await outbox.get()) and not is_cut_off:
                await context.write(data)
                unread -= len(data)
        finally:
            reading.cancel()
        if is_cut_off:
            await abort(context, Refusal("slow_reader", "the client does not read its answers"))


def read_request(data: bytes) -> dict[str, Any]:
    """As the WebSocket's streaming message."""
    request = parse(proto.Request, data)
    kind = request.WhichOneof("type")
    fields = read_fields(getattr(request, kind)) if kind else {}
    return {"type": kind, "id": 0 if kind == "observe" else None} | fields


def read_fields(message: Any) -> dict[str, Any]:
    """Those that are set. The entries of a map become fields of their own."""
    fields: dict[str, Any] = {}
    for field, value in message.ListFields():
        for key, item in value.items() if field.name in ("images", "state") else [(field.name, value)]:
            if key in fields:
                raise RequestError(f"{key:.80}: it came twice")
            fields[key] = _read_value(key, item)
    return fields


def _read_value(key: str, value: Any) -> Any:
    match value:
        case proto.Observation():
            return read_fields(value)
        case proto.Image() if value.HasField("encoded"):
            return value.encoded
        case proto.Image():
            return _shaped(key, np.frombuffer(value.rgb, np.uint8), (value.height, value.width, 3))
        case proto.Vector():
            return _doubles(key, value.values)
        case proto.Matrix():
            return _shaped(key, _doubles(key, value.values), (value.rows, value.columns))
    return value


def _doubles(key: str, values: Any) -> Floats:
    if len(values) > MAX_ITEMS:
        raise RequestError(f"{key:.80}: got {len(values)} numbers, and the limit is {MAX_ITEMS}", "too_large")
    return np.array(values[:], np.float64)


def _shaped(key: str, values: Any, shape: tuple[int, ...]) -> Any:
    try:
        return values.reshape(shape)
    except ValueError:
        raise RequestError(
            f"{key:.80}: got {values.size} values for shape {list(shape)}", "malformed"
        ) from None


def _matrix(array: Floats) -> Any:
    return proto.Matrix(rows=array.shape[0], columns=array.shape[1], values=array.ravel().tolist())


def _answer(type: str, id: int | None = None, **fields: Any) -> bytes:
    if type == "chunk":
        fields["actions"] = _matrix(fields["actions"])
    return proto.Answer(id=id, **{type: fields}).SerializeToString()
