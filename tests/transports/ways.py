"""Each transport's client, as a function from an observation to actions and the round trip's seconds.

Observations are flat: the metadata's inputs, and a prompt. Nothing here imports the server.
"""

import base64
import io
import json
import re
from contextlib import closing, contextmanager
from functools import wraps
from http.client import HTTPConnection
from itertools import count
from queue import SimpleQueue
from time import perf_counter

import grpc
import msgpack
import msgpack_numpy
import numpy as np
import PIL.Image
import uvloop
import zmq

from qi_server import wire
from qi_server.client import connect, open_stream

proto, services = grpc.protos_and_services("qi_server/transports/qi.proto")


def timed(infer):
    @wraps(infer)
    def ask(observation):
        started = perf_counter()
        return infer(observation), perf_counter() - started

    return ask


def is_frame(value):
    return np.ndim(value) == 3


def short(key):
    return re.split(r"[./]", key)[-1]


def compress(observation, format="PNG"):
    def encode(frame):
        PIL.Image.fromarray(frame).save(file := io.BytesIO(), format)
        return file.getvalue()

    return {key: encode(value) if is_frame(value) else value for key, value in observation.items()}


@contextmanager
def asking_way(address):
    with connect(f"ws://{address}") as client:
        yield timed(lambda observation: client.infer(observation)["actions"])


@contextmanager
def openpi_way(address):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    client = WebsocketClientPolicy(f"ws://{address}")
    with client._ws:
        yield timed(lambda observation: client.infer(observation)["actions"])


@contextmanager
def streaming_way(address):
    async def infer(observation):
        await stream.observe(next(ids), observation)
        return (await stream.receive())["actions"]

    async def ask(observation):
        started = perf_counter()
        return await infer(observation), perf_counter() - started

    ids, opening = count(), open_stream(f"ws://{address}")
    with closing(uvloop.new_event_loop()) as loop:
        stream = loop.run_until_complete(opening.__aenter__())
        yield lambda observation: loop.run_until_complete(ask(observation))
        loop.run_until_complete(opening.__aexit__(None, None, None))


def to_json(observation):
    return json.dumps(
        observation, default=lambda v: base64.b64encode(v).decode() if isinstance(v, bytes) else v.tolist()
    )


def post(connection, body, kind="application/json", **headers):
    connection.request("POST", "/v1/infer", body, {"Content-Type": kind} | headers)
    with connection.getresponse() as response:
        return response.status, response.read()


@contextmanager
def msgpack_way(address):
    with closing(HTTPConnection(address)) as connection:
        yield timed(
            lambda o: wire.unpack(post(connection, wire.pack(o), "application/msgpack")[1])["actions"]
        )


@contextmanager
def json_way(address):
    """Its frames must be compressed already."""
    with closing(HTTPConnection(address)) as connection:
        yield timed(lambda o: np.array(json.loads(post(connection, to_json(o).encode())[1])["actions"]))


def to_proto(observation, message=None):
    message = proto.Observation() if message is None else message
    for key, value in observation.items():
        if isinstance(value, bytes):
            message.images[key].encoded = value
        elif is_frame(value):
            image = message.images[key]
            image.height, image.width, image.rgb = *value.shape[:2], value.tobytes()
        elif np.ndim(value) == 2:
            rows, columns = value.shape
            getattr(message, key).CopyFrom(proto.Matrix(rows=rows, columns=columns, values=value.ravel()))
        elif np.ndim(value) == 1:
            (message.last_action if key == "last_action" else message.state[key]).values[:] = value.tolist()
        else:
            setattr(message, key, value)
    return message


def observe_request(id, observation, **fields):
    request = proto.Request(observe={"id": id, **fields})
    to_proto(observation, request.observe.observation)
    return request


def from_matrix(matrix):
    return np.reshape(matrix.values[:], (matrix.rows, matrix.columns))


@contextmanager
def grpc_stub(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(address, credentials, options)
        if credentials
        else grpc.insecure_channel(address, options)
    ) as channel:
        stub = services.PolicyStub(channel)
        stub.channel = channel
        yield stub


@contextmanager
def grpc_way(address):
    with grpc_stub(address) as stub:
        yield timed(lambda observation: from_matrix(stub.Infer(to_proto(observation)).actions))


@contextmanager
def grpc_stream_way(address):
    def infer(observation):
        requests.put(observe_request(next(ids), observation))
        return from_matrix(next(answers).chunk.actions)

    ids, requests = count(), SimpleQueue()
    with grpc_stub(address) as stub:
        answers = stub.Stream(iter(requests.get, None))
        yield timed(infer)
        requests.put(None)


def npy_hooks():
    def encode(array):
        np.save(file := io.BytesIO(), array)
        return {"__ndarray_class__": True, "as_npy": file.getvalue()}

    return encode, lambda fields: np.load(io.BytesIO(fields["as_npy"])) if "as_npy" in fields else fields


@contextmanager
def groot_client(address, npy=False, seconds=60):
    """GR00T's client is in no package. This is its socket and its encoder: msgpack-numpy, or .npy files."""

    def call(endpoint, **fields):
        socket.send(msgpack.packb({"endpoint": endpoint, **fields}, default=encode))
        return msgpack.unpackb(socket.recv(), object_hook=decode)

    encode, decode = npy_hooks() if npy else (msgpack_numpy.encode, msgpack_numpy.decode)
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = int(1e3 * seconds), 0
        socket.connect(f"tcp://{address}")
        call.socket = socket
        yield call


def to_groot(observation):
    arrays = {short(key): value[None, None] for key, value in observation.items() if np.ndim(value)}
    return {
        "video": {name: array for name, array in arrays.items() if array.ndim == 5},
        "state": {name: array for name, array in arrays.items() if array.ndim == 3},
        "language": {"task": [[observation["prompt"]]]},
    }


@contextmanager
def groot_way(address):
    with groot_client(address) as call:
        yield timed(lambda o: call("get_action", data={"observation": to_groot(o)})[0]["action"][0])
