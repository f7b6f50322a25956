import subprocess
import sys
import threading

import numpy as np
import pytest
from websockets.sync.server import serve as serve_websocket

from qi_server import wire
from qi_server.client import Refused, connect
from tests.server.live import TOP, load, observe, serve


def test_imports_without_torch():
    program = "import sys; sys.modules['torch'] = None; import qi_server.client"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_goes_on_after_a_refusal():
    with serve(api_key="key") as url, connect(url, api_key="key") as client:
        assert client.metadata == load().metadata | {"max_message_bytes": 80 * 10**6}
        with pytest.raises(Refused, match="missing"):
            client.infer({})
        with pytest.raises(TypeError, match="cannot send object"):
            client.infer(observe() | {TOP: np.array([None])})
        for seed in (1, 2):
            observation = observe(seed) | {TOP: observe(seed)[TOP][::-1, ::-1]}
            actions = client.infer(observation)["actions"]
            np.testing.assert_array_equal(actions, load().infer(observation)["actions"])


def test_says_why_a_connection_ended():
    with serve(api_key="key", max_message_mb=1) as url:
        with pytest.raises(ConnectionError, match="401"), connect(url):
            pass
        with connect(url, "key") as client, pytest.raises(ConnectionError, match="message too big"):
            client.infer({TOP: np.zeros(10**7, np.uint8)})


def test_late_reply_is_never_taken_for_the_next(monkeypatch):
    finish, run = threading.Event(), load().engine.run_batch
    monkeypatch.setattr(load().engine, "run_batch", lambda variant: finish.wait(60) and run(variant))
    with serve() as url, connect(url, timeout=1) as client:
        with pytest.raises(TimeoutError):
            client.infer(observe(1))
        finish.set()
        with pytest.raises(ConnectionError, match="closed"):
            client.infer(observe(2))


def test_reads_fragments_and_answers_pings():
    def converse(socket):
        socket.send(wire.pack({}))
        message = socket.recv()
        assert socket.ping().wait(30)
        socket.send([message[:5], message[5:]])

    with serve_websocket(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        with connect(f"ws://127.0.0.1:{server.socket.getsockname()[1]}") as client:
            assert client.infer({"prompt": "x" * 10**5}) == {"prompt": "x" * 10**5}
