"""The C++ client against a live server, under the sanitizers."""

import io
import subprocess
import threading
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import PIL.Image
import pytest
from websockets.sync.server import serve as serve_socket

from qi_server import wire
from qi_server.client import Refused
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import ServerSettings
from tests.bridges.cpp_driver import build, driver, launch
from tests.server.live import STATE, TOP, Gate, load, observe, serve, until
from tests.server.test_access import make_certificate

PATIENT = (200, True, 0, 10, 60, 60)


@pytest.fixture
def cpp():
    with driver("address") as cpp:
        yield cpp


@pytest.fixture(params=["thread", "address"])
def threaded(request):
    with driver(request.param) as cpp:
        cpp.pacing(*PATIENT)
        yield cpp


@pytest.fixture
def url():
    with serve(max_message_mb=1) as url:
        yield url


def expected(observation, policy=None):
    return (policy or load()).infer(observation)["actions"]


def without(observation, *keys):
    return {key: value for key, value in observation.items() if key not in keys}


def tick(cpp, state, ticks=1):
    played, status, allocations = cpp.tick(state, ticks)
    assert allocations == 0
    return played, status


def first_action(cpp, state):
    return until(lambda: tick(cpp, state)[0])[0]


def test_ask_and_wait_gives_the_policys_actions(url, cpp):
    png = io.BytesIO()
    PIL.Image.fromarray(observe(1)[TOP]).save(png, "PNG")
    noise = np.random.default_rng(0).normal(size=load().metadata["noise_shape"])
    cpp.aim(url)
    assert cpp.client() == [*expected(observe()).shape, 8, "pi05", []]
    for observation in (observe(), without(observe(), "seed") | {TOP: png.getvalue(), "noise": noise}):
        cpp.see(observation | {"prompt": "räum auf"})
        assert cpp.infer()[0] == expected(observation | {"prompt": "räum auf"}).ravel().tolist()


def test_bad_and_oversized_observations_are_refused_and_the_client_goes_on(url, cpp):
    cpp.aim(url)
    cpp.client()
    for change, reason in (
        ({STATE: np.zeros(7)}, "observation.state: got float64 of shape"),
        ({TOP: np.zeros((720, 1280, 3), np.uint8)}, "and the server takes 1000000"),
    ):
        cpp.see(observe() | change)
        with pytest.raises(Refused, match=reason):
            cpp.infer()
    with pytest.raises(ValueError, match="top: got 5 bytes"):
        cpp.image(TOP, bytes(5), 48, 64)
    with pytest.raises(ValueError, match="the last row is not whole"):
        cpp.table("noise", [1, 2, 3], 2)
    cpp.see(observe())
    assert cpp.infer()[0] == expected(observe()).ravel().tolist()


def test_a_late_reply_cannot_pass_for_the_next(url, cpp, monkeypatch):
    gate = Gate(load(), monkeypatch)
    cpp.aim(url, timeout=2)
    cpp.client()
    cpp.see(observe())
    with pytest.raises(ConnectionError, match="timed out"):
        cpp.infer()
    gate.open()
    with pytest.raises(ConnectionError, match="closed"):
        cpp.infer()


def test_tls_and_the_key(cpp, tmp_path):
    files = make_certificate(tmp_path)
    with serve(api_key="secret", **files) as url:
        for arguments, reason in (
            ((url, "wrong", files["tls_cert"]), "HTTP 401"),
            ((url, "secret"), "certificate verify failed"),
            ((url.replace("127.0.0.1", "localhost"), "secret", files["tls_cert"]), "verify failed"),
        ):
            cpp.aim(*arguments)
            with pytest.raises(ConnectionError, match=reason):
                cpp.client()
        cpp.aim(url, "secret", files["tls_cert"])
        cpp.client()
        cpp.see(observe())
        assert cpp.infer()[0] == expected(observe()).ravel().tolist()


def test_settings_that_cannot_work_are_named(url, cpp):
    for arguments, name in (
        *(((bad,), "url") for bad in ("", url[5:], "ws://", url + "x", url + "00", url + "/a\r\nb")),
        ((url, "a\r\nX-Other: b"), "api_key"),
        ((url, "", "ca.pem"), "ca_file"),
        ((url.replace("ws", "wss"), "", "missing.pem"), "ca_file"),
        ((url, "", "", float("nan")), "timeout"),
    ):
        cpp.aim(*arguments)
        with pytest.raises(ValueError, match=f"^{name}: "):
            cpp.client()
    cpp.aim(url)
    cpp.pacing(0, *PATIENT[1:])
    with pytest.raises(ValueError, match="rate_hz"):
        cpp.controller()


@contextmanager
def impostor(*messages):
    def talk(socket):
        for message in messages:
            socket.send(message)
        for _ in socket:
            pass

    with serve_socket(talk, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("size, reason", [(1, "expected a map"), (17 * 2**20, "exceeded|limit")])
def test_a_server_that_sends_nonsense_is_left(cpp, size, reason):
    greeting = wire.pack(load().metadata | {"max_message_bytes": 10**6})
    with impostor(greeting, bytes(size), wire.pack(load().infer(observe()))) as url:
        cpp.aim(url)
        with pytest.raises(ConnectionError, match="does not speak qi"):
            cpp.stream()
        cpp.client()
        for reason_now in (reason, "closed"):
            with pytest.raises(ConnectionError, match=reason_now):
                cpp.infer()


def test_a_stream_gets_each_kind_of_answer(cpp):
    policy = load("fastwam", predict_frames=True)
    observation = sample_observation(policy.metadata["inputs"], 0, frame=(48, 64)) | {"seed": 0}
    actions = expected(observation, policy).ravel().tolist()
    with serve(policy) as url:
        cpp.aim(url)
        cpp.stream()
        cpp.see(observation)
        assert cpp.receive(0.01) is None
        cpp.observe(1, None, None, True)
        assert cpp.receive(60)[:3] == ["chunk", 1, actions]
        assert cpp.receive(60)[::5] == ["frames", len(policy.predict_frames(observation))]
        cpp.observe(2, 0, None, False)
        assert cpp.receive(60)[:4] == ["dropped", 2, [], "deadline"]
        cpp.observe(3, None, 5, False)
        kind, id, _, cause, message, _ = cpp.receive(60)
        assert (kind, id, cause) == ("error", 3, "invalid_input") and "inference_delay" in message
        cpp.reset_stream(7)
        assert cpp.receive(60)[:2] == ["reset", None]


def test_the_controller_joins_chunks_without_allocating(threaded, monkeypatch):
    cpp, policy, seen = threaded, load(preset="droid", action_step=(0.5,) * 8), []
    observation = sample_observation(policy.metadata["inputs"], 0, frame=(48, 64)) | {"seed": 0}
    parts = ["observation/joint_position", "observation/gripper_position"]
    state, first = np.concatenate([observation[key] for key in parts]), expected(observation, policy)[0]
    read = policy.motions.read
    monkeypatch.setattr(policy.motions, "read", lambda message: seen.append(message) or read(message))
    with serve(policy) as url:
        cpp.aim(url)
        cpp.pacing(30, *PATIENT[1:])
        cpp.see(without(observation, *parts))
        cpp.controller()
        played = [first_action(cpp, state)]
        until(lambda: played.extend(tick(cpp, state, 10)[0]) or cpp.report()[1] >= 4)
        with pytest.raises(ValueError, match="the server has 8 state values"):
            cpp.tick(state[:7], 1)
    assert played[0] == first.tolist()
    assert np.abs(np.diff(played, axis=0)).max() <= 0.5 + 1e-12
    joins = [
        (m["last_action"].tolist(), m["committed_actions"][0].tolist())
        for m in seen[2:]
        if "committed_actions" in m
    ]
    assert joins and all(join in pairwise(played) for join in joins)


def test_the_controller_waits_for_neither_the_cameras_nor_the_server(url, threaded, monkeypatch):
    cpp, state, wanted = threaded, observe()[STATE], expected(observe(1) | {STATE: observe()[STATE]})
    gate = Gate(load(), monkeypatch)
    cpp.aim(url)
    cpp.see(without(observe(), STATE))
    cpp.controller()
    cpp.lock()
    assert tick(cpp, state, 10) == ([], "connected")
    cpp.unlock()
    gate.await_run()
    assert tick(cpp, state, 10) == ([], "connected")

    cpp.see(without(observe(1), STATE))
    cpp.reset_controller(None)
    gate.open()
    assert first_action(cpp, state) == wanted[0].tolist()


def test_a_reset_seeds_the_episode(url, threaded):
    cpp, firsts = threaded, []
    cpp.aim(url)
    cpp.see(without(observe(), STATE, "seed"))
    cpp.controller()
    for seed in (1, 2, 1):
        cpp.reset_controller(seed)
        firsts.append(first_action(cpp, observe()[STATE]))
    assert firsts[0] == firsts[2] != firsts[1]


def test_the_controller_holds_and_complains_once_when_refused(url, threaded):
    cpp, state = threaded, observe()[STATE]
    cpp.aim(url)
    cpp.controller()
    for count, observation in enumerate(({}, without(observe(), STATE, TOP)), 1):
        cpp.see(observation)
        until(lambda count=count: not tick(cpp, state)[0] and len(cpp.complaints()) == count)
        assert tick(cpp, state, 20) == ([], "refused")
    assert [text.split(";")[0] for text in cpp.complaints()] == ["the cameras are off", f"{TOP}: missing"]
    cpp.see(without(observe(), STATE))
    assert first_action(cpp, state) == expected(observe())[0].tolist()


def test_the_controller_comes_back_only_to_the_same_server(threaded):
    cpp, state = threaded, observe()[STATE]
    with serve() as url:
        cpp.aim(url)
        cpp.see(without(observe(), STATE))
        cpp.controller()
        first_action(cpp, state)
    cpp.see(without(observe(), STATE, "prompt"))
    until(lambda: tick(cpp, state) == ([], "disconnected"))
    again = ServerSettings(port=int(url.rpartition(":")[2]))
    with serving(load("pi0"), again):
        until(lambda: "came back with other" in cpp.complaints()[-1])
        assert tick(cpp, state, 5) == ([], "disconnected")
    with serving(load(), again):
        assert first_action(cpp, state) == expected(observe())[0].tolist()


def test_the_example_runs(url):
    example = launch(build("address") / "example/control_loop", url)
    assert "server takes 1000000" in subprocess.run(example, capture_output=True, text=True).stderr
    with serve(load(preset="aloha")) as url:
        assert subprocess.check_output([*example[:-1], url], text=True).count("play") == 100
