"""FastWAM behind the socket and the `qi` command."""

import io
import json
import threading

import numpy as np
import PIL.Image
import pytest
from typer.testing import CliRunner

from qi_models.sampler import Euler, Prefix
from qi_server.cli import app
from qi_server.samples import sample_observation
from tests.server.live import load, raw_stream, serve, stock_client, until


def qi(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_stock_client_gets_lerobots_actions(recorded):
    saved = recorded("lerobot")
    with serve(saved.load()) as url, stock_client(url) as client:
        assert [client.get_server_metadata()[key] for key in ("family", "variant", "shift")] == [
            "fastwam",
            "base",
            5,
        ]
        actions = client.infer(saved.observation)["actions"]
    np.testing.assert_allclose(actions, saved.case.actions, atol=1e-4)
    assert set(actions[:, -1]) == {-1, 1}


def test_a_streamed_chunk_continues_the_last_with_its_gripper(recorded):
    saved = recorded("lerobot")
    with serve(saved.load()) as url, raw_stream(url) as stream:
        first = stream.ask(0, saved.observation | {"inference_delay": 0}, tick=0)["actions"]
        free = stream.ask(1, saved.observation | {"inference_delay": 6})["actions"]
        stream.ask(2, saved.observation | {"inference_delay": 0}, tick=0)
        guided = stream.ask(3, saved.observation | {"inference_delay": 6}, tick=5)["actions"]
    seams = [abs(chunk[:6] - first[5:11]) for chunk in (guided, free)]
    assert seams[0][:, :-1].mean() < 0.1 * seams[1][:, :-1].mean()
    assert not seams[0][:, -1].any() and seams[1][:, -1].any()


@pytest.mark.parametrize("steps", [1, 2, 3, 10, 30])
@pytest.mark.parametrize("shift", [0.5, 5, 12])
def test_no_step_of_a_shifted_schedule_pulls_past_the_committed_actions(steps, shift):
    sampler = Euler(steps, (8, 2), shift=shift)
    arrays = sampler.continuing(Prefix(np.ones((4, 2)), 4, "linear", max_guidance=min(10, steps)))
    assert 0 < arrays["pulls"].max() <= 1
    assert arrays["strides"][:, 0, -1].sum() == pytest.approx(-1)


@pytest.fixture
def world():
    policy = load("fastwam", steps=2, predict_frames=True)
    return policy, sample_observation(policy.metadata["inputs"], 0)


def test_frames_follow_their_chunk_on_request(world):
    policy, observation = world
    with serve(policy) as url, raw_stream(url) as stream:
        assert stream.metadata["predicts_frames"]
        assert stream.ask(0, observation, frames=True)["type"] == "chunk"
        message = stream.receive()
        assert stream.ask(1, observation)["type"] == "chunk"
        assert "expected true or false" in stream.ask(2, observation, frames="yes")["message"]
    assert (message["type"], message["id"]) == ("frames", 0)
    sent = np.stack([PIL.Image.open(io.BytesIO(jpeg)).convert("L") for jpeg in message["frames"]]).astype(int)
    exact = np.stack(
        [PIL.Image.fromarray(frame).convert("L") for frame in policy.predict_frames(observation)]
    )
    assert abs(sent - exact).mean() < 0.2 * abs(sent - exact[::-1]).mean()


def test_frames_wait_for_calls_and_end_with_the_episode(world, monkeypatch):
    policy, observation = world
    slices, finish = [], policy.frames._finish
    monkeypatch.setattr(policy.frames, "_finish", lambda work: slices.append(finish(work)))
    with serve(policy) as url, raw_stream(url) as stream:
        with policy.prepare(observation):  # A call that is under way.
            assert stream.ask(0, observation, frames=True)["type"] == "chunk"
            assert stream.ask(1, observation, frames=True)["type"] == "chunk"
            assert stream.receive() == {"type": "frames", "id": 1, "frames": [], "reason": "busy"}
            stream.send("reset")
            assert stream.receive() == {"type": "reset"}
            until(lambda: not policy.frames._lock.locked())
        assert not slices
        stream.sync()
    assert not any(thread.name.startswith("qi-frames") for thread in threading.enumerate())


def test_frames_are_refused_unless_loaded():
    policy = load("fastwam", steps=2)
    with serve(policy) as url, raw_stream(url) as stream:
        answer = stream.ask(0, sample_observation(policy.metadata["inputs"], 0), frames=True)
    assert answer["type"] == "error" and "predict_frames" in answer["message"]


def test_the_demo_writes_a_gif(tmp_path):
    assert "9 frames" in qi("demo", "--gif", tmp_path / "future.gif")
    with PIL.Image.open(tmp_path / "future.gif") as gif:
        assert (gif.n_frames, gif.size) == (9, (128, 64))


def test_inspect_reads_a_pt(recorded):
    path = recorded("upstream-robotwin").path
    facts = json.loads(
        qi("inspect", path, "--preset", "robotwin", "--variant", "idm", "--shift", 1, "--json")
    )
    assert (facts["family"], facts["action_dim"]) == ("fastwam", 14)
    assert facts["inputs"]["left_camera"]["shape"] == [128, 160, 3]


def test_bench_times_its_shape():
    arguments = ("--shape", "robotwin", "--steps", 1, "--calls", 2, "--device", "cpu", "--json")
    result = json.loads(qi("bench", "random:fastwam-tiny", *arguments))
    assert list(result["stages"]) == ["vision", "video", "action", "total"]
    assert result["rel_error"] < 1e-5
