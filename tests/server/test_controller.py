"""The control-loop clients against a live server."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.sync.server import serve as serve_websocket

from qi_server.client import AsyncController, Controller, Refused, open_stream
from qi_server.server import serving
from qi_server.settings import ServerSettings
from scripts import plot_seams
from tests.server.live import TOP, Gate, load, observe, scrape, serve, until

# So slow a robot that no action expires on a busy machine.
PATIENT = {"rate_hz": 0.01, "max_age_s": 600, "max_late_s": 600}


def next_action(controller, observation):
    return until(lambda: [a for a in [controller.next_action(observation)] if a is not None])[0]


def actions(observation):
    return load().infer(observation)["actions"]


def test_it_plays_chunk_after_chunk_and_observes_only_when_it_must():
    observed = []

    def camera():
        observed.append(1)
        return observe()

    with serve(api_key="key") as url, Controller(url, api_key="key", **PATIENT) as controller:
        played = [next_action(controller, camera) for _ in range(40)]
        report = controller.report()
        assert scrape(url)["qi_guided_chunks_total",] > 0
    np.testing.assert_array_equal(played[0], actions(observe())[0])
    assert report.actions == 40
    assert len(observed) - report.chunks - report.expired in (0, 1)
    assert min(report[:6]) > 0


def test_with_asyncio():
    async def camera():
        return observe(3)

    async def drive(url):
        async with AsyncController(url, **PATIENT) as controller:
            while (action := await controller.next_action(camera)) is None:
                await asyncio.sleep(0.005)
        async with open_stream(url) as stream:
            await stream.reset()
            await stream.observe(7, observe(3), deadline_ms=60_000)
            return action, await stream.receive(), await stream.receive()

    with serve() as url:
        action, reset, chunk = asyncio.run(drive(url))
    assert (reset, chunk["id"]) == ({"type": "reset"}, 7)
    np.testing.assert_array_equal([action, chunk["actions"][0]], [actions(observe(3))[0]] * 2)


def test_a_reset_leaves_nothing_of_the_last_episode(monkeypatch):
    expected, gate = actions(observe(2))[0], Gate(load(), monkeypatch)
    with serve() as url, Controller(url, **PATIENT) as controller:
        gate.open(1)
        next_action(controller, observe(1))
        gate.await_run()
        gate.await_run()  # Nine actions are queued, and the next call is running.
        controller.reset()
        assert controller.next_action(observe(2)) is None
        gate.open()
        np.testing.assert_array_equal(next_action(controller, observe(2)), expected)


def test_a_refusal_is_raised_and_it_goes_on():
    with serve(max_message_mb=1) as url, Controller(url, **PATIENT) as controller:
        with pytest.raises(Refused, match=f"{TOP}: missing"):
            next_action(controller, observe() | {TOP: None})
        with pytest.raises(Refused, match="the server takes 1000000"):
            controller.next_action(observe() | {TOP: np.zeros((1080, 1920, 3), np.uint8)})
        np.testing.assert_array_equal(next_action(controller, observe()), actions(observe())[0])


def test_it_outlives_a_restart_but_not_a_change_of_model():
    observation = observe() | {"prompt": "sweep"}

    def run_dry():
        return controller.next_action(observation) is None and controller.status == "disconnected"

    with ExitStack() as server:
        url = server.enter_context(serve())
        again = ServerSettings(port=int(url.rpartition(":")[2]))
        with Controller(url, **PATIENT) as controller:
            next_action(controller, observation)
            server.close()
            until(run_dry)
            with serving(load(), again):
                action = next_action(controller, observation | {"prompt": None})
            np.testing.assert_array_equal(action, actions(observation)[0])
            until(run_dry)
            with serving(load("pi0"), again), pytest.raises(Refused, match="came back with another"):
                next_action(controller, observation)


def test_a_first_connection_that_fails_says_why():
    with serve(api_key="key") as url, pytest.raises(ConnectionError, match="401"), Controller(url, 50):
        pass
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            pytest.raises(ConnectionRefusedError),
            Controller(f"ws://127.0.0.1:{closed.getsockname()[1]}", 50),
        ):
            pass
    with serve_websocket(list, "127.0.0.1", 0) as other:
        threading.Thread(target=other.serve_forever).start()
        url = f"ws://127.0.0.1:{other.socket.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=r"does not speak qi\.stream\.v1"), Controller(url, 50):
            pass
    assert "qi-client" not in [thread.name for thread in threading.enumerate()]


def test_the_plot_of_seams_can_be_made(tmp_path, capsys):
    plot_seams.main(tmp_path / "seams.png", "2")
    assert (tmp_path / "seams.png").read_bytes().startswith(b"\x89PNG")
    assert "chunking on: " in capsys.readouterr().out
