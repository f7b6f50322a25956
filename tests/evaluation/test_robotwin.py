"""The adapter against a live server, called as RoboTwin's `script/eval_policy.py` calls it."""

from importlib import import_module

import numpy as np
import pytest

from tests.server.live import load, serve

adapter = import_module("qi_server.evaluation.robotwin")
CAMERAS = ("head_camera", "left_camera", "right_camera")


class TaskEnv:
    eval_video_path, step_lim = None, 30

    def __init__(self, succeeds_at=None):
        self.played, self.succeeds_at = [], succeeds_at

    take_action_cnt = property(lambda self: len(self.played))
    eval_success = property(lambda self: len(self.played) == self.succeeds_at)

    def get_instruction(self):
        return np.random.choice(["lift the pot"])

    def get_obs(self):
        random = np.random.default_rng(len(self.played))
        return {
            "observation": {
                name: {"rgb": random.integers(0, 256, (240, 320, 3), np.uint8)} for name in CAMERAS
            },
            "joint_action": {"vector": random.uniform(-1, 1, 14)},
        }

    def take_action(self, action, action_type):
        assert action_type == "qpos"
        self.played.append(action)


def run_episode(model, env):
    adapter.reset_model(model)
    while env.take_action_cnt < env.step_lim and not env.eval_success:
        adapter.eval(env, model, env.get_obs())
    return np.array(env.played)


def test_it_plays_the_servers_actions_until_the_limit_or_success():
    policy, seen = load("fastwam", "robotwin", steps=2), TaskEnv().get_obs()
    observation = {name: seen["observation"][name]["rgb"] for name in CAMERAS}
    observation |= {"state": seen["joint_action"]["vector"], "prompt": "lift the pot", "seed": 0}
    expected = policy.infer(observation)["actions"]
    with serve(policy) as url:
        model = adapter.get_model({"url": url, "seed": 0})
        played = run_episode(model, TaskEnv())
        assert len(run_episode(model, TaskEnv(succeeds_at=3))) == 3
        with pytest.raises(ValueError, match="expected 1 to 32"):
            adapter.get_model({"url": url, "seed": 0, "replan": 33})
    assert played.shape == (30, 14)
    np.testing.assert_array_equal(played[:24], expected[:24])
    assert (played[24] != expected[24]).all()


def test_another_robots_server_is_refused():
    with serve() as url, pytest.raises(ValueError, match="--preset robotwin"):
        adapter.get_model({"url": url, "seed": 0})
