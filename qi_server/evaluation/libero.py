"""LIBERO, under the protocol of openpi's example, which the published figures follow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qi_models.errors import LoadError
from qi_server.evaluation.suite import Metadata, Picture, Suite, Task, starting

MAX_STEPS = {
    "libero_10": 520,
    "libero_spatial": 220,
    "libero_object": 280,
    "libero_goal": 300,
    "libero_90": 400,
}
CAMERAS = {"observation/image": "agentview_image", "observation/wrist_image": "robot0_eye_in_hand_image"}
SIDE, START_STATES = 256, 50
SETTLING_STEPS, REST = 10, np.array([0.0] * 6 + [-1.0])
"""Objects start above the table. The arm waits, with its gripper open, until they lie still."""


def open_suite(name: str, chosen: Sequence[str] = ()) -> Suite:
    with starting("libero"):
        from libero.libero import benchmark, envs, get_libero_path

    tasks = benchmark.get_benchmark_dict()[name]()
    numbers = {tasks.get_task(number).name: number for number in range(tasks.n_tasks)}
    if unknown := [task for task in chosen if task not in numbers]:
        raise LoadError(f"--task: {name} has no {unknown[0]!r}; it has {', '.join(numbers)}")

    def open_scene(task_name: str, seed: int, metadata: Metadata) -> Libero:
        if not CAMERAS.keys() <= metadata["inputs"].keys():
            raise LoadError("LIBERO needs a server that was started with --preset libero")
        task = tasks.get_task(numbers[task_name])
        definition = Path(get_libero_path("bddl_files"), task.problem_folder, task.bddl_file)
        with starting("libero"):
            env = envs.OffScreenRenderEnv(
                bddl_file_name=str(definition), camera_heights=SIDE, camera_widths=SIDE
            )
        return Libero(env, tasks.get_task_init_states(numbers[task_name]), seed)

    return Suite(
        name,
        [Task(task, tasks.get_task(numbers[task]).language) for task in chosen or numbers],
        open_scene,
        episodes=START_STATES,
        max_steps=MAX_STEPS[name],
        action_dim=len(REST),
        rate_hz=20,
        preset="libero",
        max_episodes=START_STATES,
    )


class Libero:
    def __init__(self, env: Any, start_states: Any, seed: int) -> None:
        self._env, self._start_states, self._seed = env, start_states, seed
        self._resets = START_STATES

    def reset(self, episode: int) -> None:
        # Each reset draws the furniture's places, which no start state holds, from one stream for the task.
        if episode < self._resets:
            self._env.seed(self._seed)
            self._resets = 0
        for _ in range(self._resets, episode + 1):
            self._env.reset()
        self._resets = episode + 1
        self._env.set_init_state(self._start_states[episode])
        for _ in range(SETTLING_STEPS):
            self.step(REST)

    def observe(self) -> dict[str, NDArray[Any]]:
        seen = self._seen
        state = (seen["robot0_eef_pos"], axis_angle(seen["robot0_eef_quat"]), seen["robot0_gripper_qpos"])
        # The training data holds the frames turned by 180 degrees. The server resizes them.
        frames = {key: np.ascontiguousarray(seen[camera][::-1, ::-1]) for key, camera in CAMERAS.items()}
        return frames | {"observation/state": np.concatenate(state)}

    def step(self, action: NDArray[Any]) -> bool:
        self._seen, _, done, _ = self._env.step(action.tolist())
        return bool(done)

    def picture(self) -> Picture:
        return self.observe()["observation/image"]

    def close(self) -> None:
        self._env.close()


def axis_angle(quaternion: NDArray[np.float64]) -> NDArray[np.float64]:
    """From x, y, z, w. As in the training data, the angle runs up to 2 pi: the gripper's is near pi."""
    half = np.arccos(np.clip(quaternion[3], -1, 1))
    return quaternion[:3] * 2 * half / np.sin(half) if abs(quaternion[3]) < 1 else np.zeros(3)
