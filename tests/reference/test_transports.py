"""One observation through every transport, and LeRobot's own async client."""

import pickle
import threading

import grpc
import numpy as np
import pytest

from qi_server.samples import sample_observation
from qi_server.transports import lerobot
from tests.bridges.ways import cpp_way, ros_way
from tests.server.live import load, scrape, serve_all, until
from tests.transports import ways
from tests.transports.lerobot_way import Empty, Robot, TimedObservation, lerobot_client, lerobot_way

SEED = 7


@pytest.fixture(scope="module")
def policy():
    return load("pi05", "aloha", steps=2)


@pytest.fixture(scope="module")
def server(policy):
    with serve_all(policy, seed=SEED, max_message_mb=5) as server:
        yield server


@pytest.fixture
def observation(policy):
    return sample_observation(policy.metadata["inputs"], 0, frame=(48, 64))


def test_every_transport_gives_the_same_actions(server, policy, observation):
    noisy = observation | {"noise": np.random.default_rng(1).standard_normal((50, 32), np.float32)}
    with_noise, seeded = (policy.infer(each)["actions"] for each in (noisy, observation | {"seed": SEED}))
    assert np.abs(with_noise - seeded).max() > 0.1
    cases = {
        "ask and wait": (ways.asking_way(server.websocket), noisy, with_noise),
        "openpi": (ways.openpi_way(server.websocket), noisy, with_noise),
        "streaming": (ways.streaming_way(server.websocket), noisy, with_noise),
        "C++": (cpp_way(server.url), noisy, with_noise),
        "REST, msgpack": (ways.msgpack_way(server.rest), noisy, with_noise),
        "REST, JSON": (ways.json_way(server.rest), ways.compress(noisy), with_noise),
        "gRPC": (ways.grpc_way(server.grpc), noisy, with_noise),
        "gRPC, streaming": (ways.grpc_stream_way(server.grpc), noisy, with_noise),
        "ROS 2": (ros_way(server.url), observation, seeded),
        "LeRobot": (lerobot_way(server.lerobot, observation), observation, seeded.astype(np.float32)),
        "GR00T": (ways.groot_way(server.groot), observation, seeded.astype(np.float32)),
    }
    for name, (way, sent, expected) in cases.items():
        with way as ask:
            np.testing.assert_array_equal(ask(sent)[0], expected, err_msg=name)


def test_lerobots_control_loop_plays_chunk_after_chunk(server, policy, observation):
    robot = Robot(observation)
    with lerobot_client(
        server.lerobot, robot, actions_per_chunk=6, chunk_size_threshold=0, fps=100
    ) as client:
        assert client.start()
        threads = [
            threading.Thread(target=client.receive_actions),
            threading.Thread(target=client.control_loop, args=[observation["prompt"]]),
        ]
        for thread in threads:
            thread.start()
        until(lambda: len(robot.played) > 20)
        client.shutdown_event.set()
    for thread in threads:
        thread.join()
    first = policy.infer(observation | {"seed": SEED})["actions"].astype(np.float32)
    np.testing.assert_array_equal(robot.played[:6], first[:6])
    assert not np.array_equal(robot.played[6], first[6])


def test_lerobots_client_is_told_what_does_not_fit(server, policy, observation, caplog):
    def refused(robot, **config):
        with lerobot_client(server.lerobot, robot, **config) as client:
            return not client.start() and caplog.text

    assert "got 'act', and this server has pi05" in refused(Robot(observation), policy_type="act")
    assert "the robot has 13 values" in refused(Robot(observation | {"state": np.zeros(13)}))
    mirrored = Robot(observation)
    mirrored.observation_features = dict.fromkeys(policy.metadata["state_names"][::-1], float)
    assert "in another order" in refused(mirrored)


def test_lerobots_bad_observations_get_no_actions_and_the_next_does(server, observation, caplog):
    def send(**changes):
        return client.send_observation(TimedObservation(0.0, 0, robot.seen | {"task": "wave"} | changes))

    robot = Robot(observation)
    with lerobot_client(server.lerobot, robot) as client:
        assert not send()
        assert client.start()
        for changes, reason in [
            ({"cam_high": None}, "cam_high: missing"),
            ({"joint3.pos": float("nan")}, "joint3.pos: got NaN"),
            ({"cam_high": np.zeros((1080, 1920, 3), np.uint8)}, "over the limit of 5000000 bytes"),
            ({"other": print}, "'print', which is refused"),
        ]:
            assert not send(**changes)
            assert reason in caplog.text
        assert send(cam_high=np.zeros((48, 64, 1), np.uint8))
        with pytest.raises(grpc.RpcError, match="expected an RGB image"):
            client.stub.GetActions(Empty())
        assert send(cam_high=np.zeros((720, 1280, 3), np.uint8))  # In two pieces.
        assert len(pickle.loads(client.stub.GetActions(Empty()).data)) == 50


def test_lerobots_clients_never_get_each_others_actions_and_are_forgotten(policy, observation, monkeypatch):
    with (
        serve_all(policy, ["lerobot"]) as server,
        lerobot_client(server.lerobot, Robot(observation)) as first,
        lerobot_client(server.lerobot, Robot(observation)) as second,
    ):
        assert first.start() and second.start()
        waits = [client.stub.GetActions.future(Empty()) for client in (first, second)]
        assert any("share a connection" in str(wait.exception()) for wait in waits)
        assert scrape(server.url)["qi_clients",] == 0
        monkeypatch.setattr(lerobot, "DEAD_PEER_MS", 100)
        assert first.start()
        until(lambda: scrape(server.url)["qi_clients",] == 0)
