"""openpi's own client against a live server, sending what openpi's example robots send."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openpi_client.action_chunk_broker import ActionChunkBroker

from tests.server.live import load, observe, serve, stock_client


def robot_observation(preset, seed):
    random = np.random.default_rng(seed)

    def frame(*shape):
        return random.integers(0, 256, shape, np.uint8)

    def two_arms(joints, *shape):
        names = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")
        return {"state": random.uniform(0, 1, joints), "images": {name: frame(*shape) for name in names}}

    robots = {
        None: observe(seed),
        "libero": {
            "observation/image": frame(224, 224, 3),
            "observation/wrist_image": frame(224, 224, 3),
            "observation/state": random.uniform(-1, 1, 8),
        },
        "droid": {
            "observation/exterior_image_1_left": frame(180, 320, 3),
            "observation/wrist_image_left": frame(180, 320, 3),
            "observation/joint_position": random.uniform(-1, 1, 7),
            "observation/gripper_position": np.float32(0.25),
        },
        "aloha": two_arms(14, 3, 224, 224),
        "unitree_g1": two_arms(16, 120, 160, 3),
    }
    return robots[preset] | {"prompt": "fold the towel", "seed": seed}


@pytest.mark.parametrize("family", ["pi05", "pi0"])
@pytest.mark.parametrize(
    ("preset", "joints"), [(None, 7), ("libero", 7), ("droid", 8), ("aloha", 14), ("unitree_g1", 16)]
)
def test_replies_equal_the_policys(family, preset, joints):
    policy = load(family, preset)
    first, second = (robot_observation(preset, seed) for seed in (1, 2))
    expected = [policy.infer(observation)["actions"] for observation in (first, second)]
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    with serve(policy) as url, stock_client(url) as client:
        metadata = client.get_server_metadata()
        assert (metadata["family"], metadata["action_dim"]) == (family, joints)
        assert metadata["random_weights"] is True
        assert ("reset_pose" in metadata) == (preset == "aloha")
        actions = client.infer(first)["actions"]
        assert (actions.shape, actions.dtype) == ((metadata["horizon"], joints), np.float64)
        np.testing.assert_array_equal(actions, expected[0])

        broker = ActionChunkBroker(client, action_horizon=4)
        played = [broker.infer(observation)["actions"] for observation in [first] * 4 + [second] * 4]
        np.testing.assert_array_equal(played, [*expected[0][:4], *expected[1][:4]])


def test_timing_fields_are_openpis():
    with serve() as url, stock_client(url) as client:
        first, second = client.infer(observe()), client.infer(observe())
    assert 0 < first["policy_timing"]["infer_ms"] < first["server_timing"]["infer_ms"]
    assert "prev_total_ms" not in first["server_timing"]
    assert second["server_timing"]["prev_total_ms"] > first["server_timing"]["infer_ms"]


def test_clients_at_once_each_get_their_own_actions():
    observations = [observe(seed) | {"prompt": f"task {seed}"} for seed in range(4)]

    def drive(observation):
        with stock_client(url) as client:
            return [client.infer(observation)["actions"] for _ in range(3)]

    with serve() as url, ThreadPoolExecutor(4) as robots:
        for observation, replies in zip(observations, robots.map(drive, observations), strict=True):
            np.testing.assert_array_equal(replies, [load().infer(observation)["actions"]] * 3)
