"""Collects the demo policy's training data from Meta-World's experts: python scripts/collect_demo.py FOLDER

It needs the `metaworld` extra. The robot strays from the expert's path, so that the data shows how to come
back to it. Each frame's label is the chunk that the undisturbed expert would run from there.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qi_server.evaluation.metaworld import PLAIN_CAMERA, PROMPTS, STATE, MetaWorld

SEED = 2**32
"""Not one that `qi eval` takes."""
SIDE, HORIZON, MAX_FRAMES = 112, 20, 24


def plan(scene: MetaWorld, expert: Any) -> NDArray[np.float32]:
    """Runs the expert, and takes the simulator back to where it was."""
    import mujoco

    env, truth, chunk = scene.env, scene.truth, []
    everything, steps = mujoco.mjtState.mjSTATE_INTEGRATION, env.curr_path_length
    saved = np.empty(mujoco.mj_stateSize(env.model, everything))
    mujoco.mj_getState(env.model, env.data, saved, everything)
    for _ in range(HORIZON):
        chunk.append(expert.get_action(scene.truth.copy()).clip(-1, 1))
        scene.step(chunk[-1])
    mujoco.mj_setState(env.model, env.data, saved, everything)
    scene.truth, env.curr_path_length = truth, steps
    return np.stack(chunk)


def stray(scene: MetaWorld, expert: Any, episode: int) -> Iterator[tuple[NDArray[Any], ...]]:
    random = np.random.default_rng(episode)
    spread = random.uniform(0, 0.5)
    scene.reset(episode)
    for _ in range(MAX_FRAMES):
        seen, chunk = scene.observe(), plan(scene, expert)
        yield seen[PLAIN_CAMERA], seen[STATE], chunk
        drift = random.normal(0, spread, 4) * [1, 1, 1, 0]
        if any(scene.step(action + drift) for action in chunk[: random.integers(4, 13)]):
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=400, help="of each task")
    parser.add_argument("--first", type=int, default=0, help="the number of the first episode")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    episodes = range(arguments.first, arguments.first + arguments.episodes)
    warnings.filterwarnings("ignore", "Constant.s. may be too high")
    for task, prompt in PROMPTS.items():
        scene = MetaWorld(task, SEED, PLAIN_CAMERA, (SIDE, SIDE))
        from metaworld.policies import ENV_POLICY_MAP

        expert = ENV_POLICY_MAP[task]()
        rows = [row for episode in episodes for row in stray(scene, expert, episode)]
        frames, states, chunks = map(np.stack, zip(*rows, strict=True))
        np.savez_compressed(
            arguments.folder / task, prompt=prompt, frames=frames, states=states, chunks=chunks
        )
        print(f"{task}: {len(rows)} frames", flush=True)
        scene.close()


if __name__ == "__main__":
    main()
