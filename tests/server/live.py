"""What the tests of a live server share."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection
from types import SimpleNamespace

from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from qi_server import Policy
from qi_server.access import bind
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import ServerSettings

TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"


@cache
def load(family="pi05", preset=None, **settings):
    return Policy.load(f"random:{family}-tiny", preset=preset, device="cpu", **settings)


def serve(policy=None, **settings):
    return serving(policy or load(), ServerSettings(port=0, **settings))


def observe(seed=0):
    return sample_observation(load().metadata["inputs"], seed, frame=(48, 64)) | {"seed": seed}


@contextmanager
def stock_client(url, **options):
    client = WebsocketClientPolicy(url, **options)
    with client._ws:  # It has no method that closes it.
        yield client


def until(condition, seconds=60):
    """Waits for something that another thread or process brings about."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


class Gate:
    """Holds each run of a policy's network until the test lets it through."""

    def __init__(self, policy, monkeypatch):
        self._arrived, self._passes = threading.Semaphore(0), threading.Semaphore(0)
        run, self.sizes = policy.engine.run_batch, []

        def held(variant):
            self.sizes.append(policy.engine.batch)
            self._arrived.release()
            assert self._passes.acquire(timeout=60)
            return run(variant)

        monkeypatch.setattr(policy.engine, "run_batch", held)

    def await_run(self):
        assert self._arrived.acquire(timeout=60)

    def open(self, runs=10**4):
        self._passes.release(runs)


def poll_as_a_gpu(policy, monkeypatch):
    """A thread stands in for the GPU, so that the event loop launches the network and polls for its end."""
    engine, run, gpu, runs = policy.engine, policy.engine.run_batch, ThreadPoolExecutor(1), []
    monkeypatch.setattr(engine, "is_polled", True)
    monkeypatch.setattr(engine, "launch", lambda variant: runs.append(gpu.submit(run, variant)))
    monkeypatch.setattr(engine, "is_done", lambda: not wait(runs, timeout=0.001).not_done)
    monkeypatch.setattr(engine, "run_batch", lambda variant: runs.pop().result())


class RawStream:
    """The streaming protocol through the websockets library and openpi's encoder, with nothing of Qi's."""

    def __init__(self, socket):
        self.socket = socket
        self.metadata = self.receive()

    def send(self, type, **fields):
        self.socket.send(msgpack_numpy.packb({"type": type, **fields}))

    def observe(self, id, observation=None, **fields):
        self.send("observe", id=id, observation=observation or observe(id), **fields)

    def receive(self):
        return msgpack_numpy.unpackb(self.socket.recv(60))

    def ask(self, id, observation=None, **fields):
        self.observe(id, observation, **fields)
        return self.receive()

    def sync(self):
        """Returns once the server has read all that was sent. No answer may be on its way."""
        self.send("no such type")
        assert self.receive()["cause"] == "malformed"


@contextmanager
def raw_stream(url, max_queue=None, **options):
    with connect(url, subprotocols=["qi.stream.v1"], proxy=None, max_queue=max_queue, **options) as socket:
        yield RawStream(socket)


def get(url, path):
    connection = HTTPConnection(url.removeprefix("ws://"), timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(url):
    """Each sample's value, under its name followed by its labels' values."""
    families = text_string_to_metric_families(get(url, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@contextmanager
def serve_all(policy=None, transports=("rest", "grpc", "lerobot", "groot"), **settings):
    """Yields each transport's address, and the WebSocket's URL."""
    settings = ServerSettings(port=0, **{f"{name}_port": 0 for name in transports}, **settings)
    ports = bind(settings)
    addresses = {name: port.address for name, port in ports.items()}
    with serving(policy or load(), settings, ports) as url:
        yield SimpleNamespace(url=url, **addresses)
