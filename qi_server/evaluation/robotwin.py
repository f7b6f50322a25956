"""The policy that RoboTwin 2.0's `script/eval_policy.py` loads by name, and calls through three functions."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any

from qi_server.client import connect

CAMERAS = ("head_camera", "left_camera", "right_camera")
REPLAN = 24
"""As in FastWAM's own evaluation."""


class RemotePolicy:
    def __init__(self, url: str, replan: int, seed: int) -> None:
        self._url, self._replan, self._seeds = url, replan, count(seed << 32)
        self._connection = ExitStack()
        self.reset()
        metadata = self._client.metadata
        if metadata["inputs"].keys() != {*CAMERAS, "state"}:
            raise ValueError(f"RoboTwin needs {url} to be started with --preset robotwin")
        if not 1 <= replan <= metadata["horizon"]:
            raise ValueError(f"replan: got {replan}, expected 1 to {metadata['horizon']}")

    def reset(self) -> None:
        """A new connection, so that the server keeps nothing of the episode before."""
        self._connection.close()
        self._client = self._connection.enter_context(connect(self._url, os.environ.get("QI_API_KEY")))
        self._motion: dict[str, Any] = {}

    def act(self, task_env: Any, seen: Mapping[str, Any]) -> None:
        observation = {camera: seen["observation"][camera]["rgb"] for camera in CAMERAS}
        observation |= {"state": seen["joint_action"]["vector"], "seed": next(self._seeds)}
        # RoboTwin's instruction is a numpy string.
        reply = self._client.infer(observation | self._motion | {"prompt": str(task_env.get_instruction())})
        actions = reply["actions"][: self._replan].copy()
        self._motion = {"last_action": actions[-1], "previous_actions": reply["actions"][self._replan :]}
        for number, action in enumerate(actions):
            if task_env.eval_success or task_env.take_action_cnt >= task_env.step_lim:
                return
            if number and task_env.eval_video_path:
                task_env.get_obs()  # Its video shows the last observation.
            task_env.take_action(action, action_type="qpos")


def get_model(usr_args: Mapping[str, Any]) -> RemotePolicy:
    url, replan = usr_args.get("url", "ws://127.0.0.1:8000"), usr_args.get("replan", REPLAN)
    return RemotePolicy(url, replan, usr_args["seed"])


def eval(task_env: Any, model: RemotePolicy, observation: Mapping[str, Any]) -> None:
    model.act(task_env, observation)


def reset_model(model: RemotePolicy) -> None:
    model.reset()
