"""Meta-World, seen as in LeRobot's data set: one corner camera, the hand's position and its opening."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qi_models.errors import LoadError
from qi_server.evaluation.suite import Metadata, Picture, Suite, Task, starting

PROMPTS = {
    "faucet-open-v3": "Rotate the faucet counter-clockwise",
    "faucet-close-v3": "Rotate the faucet clockwise",
    "drawer-open-v3": "Open a drawer",
    "button-press-topdown-v3": "Press a button from the top",
    "window-open-v3": "Push and open a window",
}
"""The demo policy's tasks."""
PLAIN_CAMERA = "observation.images.plain"
"""It shows no shadows, reflections or smoothed edges, which take most of a CPU's time."""
STATE, STATE_DIM = "observation.state", 4


class View(NamedTuple):
    size: tuple[int, ...]
    smooth: bool
    shadows: bool


FOR_PEOPLE = View((256, 256), smooth=True, shadows=False)


def open_suite(chosen: Sequence[str] = ()) -> Suite:
    """Each of `chosen` is NAME or NAME=PROMPT."""
    with starting("metaworld"):
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    tasks = []
    for name, _, prompt in (text.partition("=") for text in chosen or PROMPTS):
        if name not in ALL_V3_ENVIRONMENTS:
            raise LoadError(f"--task: Meta-World has no {name!r}; it has {', '.join(ALL_V3_ENVIRONMENTS)}")
        if not (prompt or name in PROMPTS):
            raise LoadError(f"--task {name} needs the prompt that it was trained with: '{name}=PROMPT'")
        tasks.append(Task(name, prompt or PROMPTS[name]))
    return Suite("metaworld", tasks, _open_scene, episodes=30, max_steps=500, action_dim=4, rate_hz=80)


def _open_scene(task: str, seed: int, metadata: Metadata) -> "MetaWorld":
    inputs = {key: array for key, array in metadata["inputs"].items() if not array["optional"]}
    cameras = [key for key, array in inputs.items() if array["dtype"] == "uint8"]
    if len(cameras) != 1:
        raise LoadError(
            f"Meta-World has one camera, and the model needs {len(cameras)}: {', '.join(cameras)}"
        )
    return MetaWorld(task, seed, cameras[0], tuple(inputs[cameras[0]]["shape"][:2]))


class MetaWorld:
    truth: NDArray[np.float64]
    """All that the simulator tells, with the objects and the goal. A policy only gets the hand."""

    def __init__(self, task: str, seed: int, camera: str, size: tuple[int, ...]) -> None:
        self._seed, self._camera = seed, camera
        self._view = View(size, smooth=camera != PLAIN_CAMERA, shadows=camera != PLAIN_CAMERA)
        with starting("metaworld"):
            import mujoco
            from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

            self._mujoco = mujoco
            self.env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-goal-observable"](seed=0)
            # Otherwise every reset gives the same scene.
            self.env._freeze_rand_vec, self.env.seeded_rand_vec = False, True
            self._renderers = {view: self._make_renderer(view) for view in (self._view, FOR_PEOPLE)}

    def reset(self, episode: int) -> None:
        self.env.np_random = np.random.default_rng([self._seed, episode])
        self.env.reset()
        # A reset moves the objects in the model, and leaves their old places in the data.
        self._mujoco.mj_forward(self.env.model, self.env.data)
        self.truth = self.env._get_obs()

    def observe(self) -> dict[str, NDArray[Any]]:
        return {self._camera: self._render(self._view), STATE: self.truth[:STATE_DIM].astype(np.float32)}

    def step(self, action: NDArray[Any]) -> bool:
        self.truth, _, _, _, info = self.env.step(action)
        return bool(info["success"])

    def picture(self) -> Picture:
        return self._render(FOR_PEOPLE)

    def close(self) -> None:
        for renderer in self._renderers.values():
            renderer.close()

    def _make_renderer(self, view: View) -> Any:
        visual, flags = self.env.model.vis, self._mujoco.mjtRndFlag
        visual.global_.offheight, visual.global_.offwidth = view.size
        visual.quality.offsamples, visual.quality.shadowsize = 4 * view.smooth, 4096 * view.shadows
        renderer = self._mujoco.Renderer(self.env.model, *view.size)
        for flag in (flags.mjRND_SHADOW, flags.mjRND_REFLECTION):
            renderer.scene.flags[flag] = view.shadows
        return renderer

    def _render(self, view: View) -> Picture:
        self._renderers[view].update_scene(self.env.data, "corner4")
        return np.ascontiguousarray(self._renderers[view].render()[::-1, ::-1])  # It hangs upside down.
