"""A bad request gets a reason and no actions, and it changes nothing for the next one."""

import pickle

import msgpack
import numpy as np
import pytest
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.server.live import STATE, TOP, WRIST, get, load, observe, scrape, serve, stock_client


def changed(key, value):
    return msgpack_numpy.packb(observe() | {key: value})


def without(key):
    return msgpack_numpy.packb({name: value for name, value in observe().items() if name != key})


def array(data, dtype, shape):
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}


BAD = {
    "missing camera": (without(WRIST), "missing_input", f"{WRIST}: missing"),
    "null camera": (changed(WRIST, None), "missing_input", f"{WRIST}: missing"),
    "missing state": (without(STATE), "missing_input", f"{STATE}: missing"),
    "missing prompt": (without("prompt"), "missing_input", "prompt or task: missing"),
    "short state": (changed(STATE, np.zeros(7)), "invalid_input", "shape [7], expected numbers of shape [8]"),
    "text state": (changed(STATE, np.array(["1"] * 8)), "invalid_input", f"{STATE}: got <U1"),
    "NaN state": (changed(STATE, np.full(8, np.nan)), "invalid_input", f"{STATE}: got NaN"),
    "infinite state": (changed(STATE, [np.inf] * 8), "invalid_input", f"{STATE}: got NaN or infinity"),
    "grey frame": (changed(TOP, np.zeros((48, 64), np.uint8)), "invalid_input", "shape [48, 64]"),
    "RGBA frame": (changed(TOP, np.zeros((48, 64, 4), np.uint8)), "invalid_input", "expected an RGB"),
    "integer frame": (changed(TOP, np.zeros((48, 64, 3), np.int32)), "invalid_input", f"{TOP}: got int32"),
    "floats to 255": (changed(TOP, np.full((48, 64, 3), 255.0)), "invalid_input", "in [0, 1]"),
    "NaN frame": (changed(TOP, np.full((48, 64, 3), np.nan)), "invalid_input", f"{TOP}: got floats from nan"),
    "wide frame": (changed(TOP, np.zeros((8, 5000, 3), np.uint8)), "too_large", f"{TOP}: got 5000x8"),
    "broken JPEG": (changed(TOP, b"\xff\xd8\xff\xe0"), "invalid_input", "not a whole JPEG"),
    "long prompt": (changed("prompt", "a " * 300), "invalid_input", "at most 200"),
    "negative seed": (changed("seed", -1), "invalid_input", "seed: got -1"),
    "object array": (changed(STATE, array(b"\0" * 64, "|O", [8])), "malformed", f"{STATE}: got dtype '|O'"),
    "short data": (changed(TOP, array(b"\0", "|u1", [48, 64, 3])), "malformed", f"{TOP}: got data"),
    "str keys": (changed(TOP, {"__ndarray__": True}), "malformed", "expected bin keys"),
    "cut msgpack": (changed("seed", 0)[:-100], "malformed", "msgpack"),
    "pickle": (pickle.dumps(observe()), "malformed", "msgpack"),
    "empty": (b"", "malformed", "msgpack"),
    "list": (msgpack.packb([1]), "malformed", "expected a map"),
    "text frame": ("{}", "malformed", "expected a binary"),
    "deep": (b"\x91" * 10**5, "too_large", "nested too deeply"),
}


@pytest.fixture(scope="module")
def url():
    with serve(max_message_mb=1) as url:
        yield url


@pytest.fixture
def bystander(url):
    """Connected throughout, and served rightly afterwards."""
    expected = load().infer(observe())["actions"]
    with stock_client(url) as client:
        yield client
        np.testing.assert_array_equal(client.infer(observe())["actions"], expected)
    assert get(url, "/readyz")[0] == 200


@pytest.mark.parametrize(("message", "cause", "reason"), BAD.values(), ids=BAD)
def test_refused_with_a_reason(url, bystander, message, cause, reason):
    errors = scrape(url)["qi_errors_total", cause]
    with connect(url, proxy=None) as socket:
        socket.recv()
        socket.send(message)
        answer = socket.recv()
        assert isinstance(answer, str)
        assert reason in answer
        assert "\n" not in answer
        socket.send(changed("seed", 0))
        assert "actions" in msgpack_numpy.unpackb(socket.recv())
    assert scrape(url)["qi_errors_total", cause] == errors + 1


def test_oversized_message_closes_only_its_connection(url, bystander):
    with stock_client(url) as client, pytest.raises(ConnectionClosed, match=r"1009.*limit of 1000000 bytes"):
        client.infer(observe() | {TOP: np.zeros((1080, 1920, 3), np.uint8)})


def test_client_that_vanishes_before_its_reply(url, bystander):
    with connect(url, proxy=None) as socket:
        socket.send(changed("seed", 5))
        socket.close_socket()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_output_that_is_not_finite_is_withheld(monkeypatch, value):
    # This robot's last value is a gripper that gets clipped, which would turn infinity into full travel.
    policy = load("pi05", "unitree_g1")
    output = np.zeros(policy.metadata["noise_shape"], np.float32)
    output[3, 15] = value
    monkeypatch.setattr(policy.engine, "run_batch", lambda variant: output[None])
    observation = {"images": {"cam_high": observe()[TOP]}, "state": np.zeros(16), "prompt": "wave"}
    with serve(policy) as url, stock_client(url) as client:
        with pytest.raises(RuntimeError, match="actions: the model gave NaN or infinity"):
            client.infer(observation)
        assert scrape(url)["qi_errors_total", "invalid_output"] == 1
