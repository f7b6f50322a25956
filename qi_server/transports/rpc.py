"""What the two gRPC transports share: the server, status codes, and a bound on what protobuf parses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from qi_models.errors import LoadError, RequestError
from qi_server.access import CLOSE_SECONDS, DEAD_PEER_MS, Port
from qi_server.jobs import Refusal
from qi_server.settings import ServerSettings

Context = Any
MAX_FIELDS = 2**13
"""In a message and all within it. An empty one is two bytes on the wire, and a hundred in memory."""
FIXED_BYTES = {1: 8, 5: 4}
VARINT, DELIMITED = 0, 2
CODES = {
    "malformed": StatusCode.INVALID_ARGUMENT,
    "missing_input": StatusCode.INVALID_ARGUMENT,
    "invalid_input": StatusCode.INVALID_ARGUMENT,
    "delay_too_long": StatusCode.INVALID_ARGUMENT,
    "unauthorized": StatusCode.UNAUTHENTICATED,
    "too_large": StatusCode.RESOURCE_EXHAUSTED,
    "too_many_connections": StatusCode.RESOURCE_EXHAUSTED,
    "slow_reader": StatusCode.RESOURCE_EXHAUSTED,
    "invalid_output": StatusCode.INTERNAL,
    "internal": StatusCode.INTERNAL,
    "unavailable": StatusCode.UNAVAILABLE,
}


def compile_proto(name: str) -> Any:
    """At import, since generated code only runs on a protobuf as new as the one that generated it."""
    import grpc_tools  # noqa: F401  So that its absence is told as any other missing module's.

    return grpc.protos(f"qi_server/transports/{name}.proto")


@asynccontextmanager
async def grpc_server(settings: ServerSettings, port: Port, name: str, methods: Any) -> AsyncIterator[Any]:
    """Add any other service inside the block, then start it."""
    options = {
        "grpc.max_receive_message_length": settings.max_message_bytes,
        "grpc.so_reuseport": 0,
        "grpc.keepalive_time_ms": DEAD_PEER_MS,
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(name, methods)], options=list(options.items())
    )
    address = port.release()
    try:
        if cert := settings.tls_cert:
            pair = (settings.tls_key or cert).read_bytes(), cert.read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise LoadError(f"cannot listen on {address}: {error}") from error
    try:
        yield server
    finally:
        await server.stop(CLOSE_SECONDS)


async def abort(context: Context, refusal: Refusal) -> NoReturn:
    await context.abort(CODES[refusal.cause], refusal.message[:2000], (("qi-cause", refusal.cause),))
    raise AssertionError("abort returned")


def parse(kind: Any, data: bytes) -> Any:
    try:
        _count_fields(data, 0, len(data), kind.DESCRIPTOR, 0)
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise RequestError(
            f"the message cannot be read as {kind.DESCRIPTOR.full_name}", "malformed"
        ) from None


def _count_fields(data: bytes, at: int, end: int, descriptor: Any, count: int) -> int:
    while at < end:
        if (count := count + 1) > MAX_FIELDS:
            raise RequestError(f"the message has over {MAX_FIELDS} fields", "too_large")
        tag, at = _varint(data, at)
        if tag & 7 == VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 == DELIMITED:
            size, at = _varint(data, at)
            field = descriptor.fields_by_number.get(tag >> 3) if tag < 2**32 else None
            if field and field.message_type:
                count = _count_fields(data, at, at + size, field.message_type, count)
            at += size
        elif tag & 7 in FIXED_BYTES:
            at += FIXED_BYTES[tag & 7]
        else:
            raise DecodeError
    return count


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
