"""Compares full-size SmolVLA with LeRobot's on this CPU: python scripts/compare_smolvla.py FOLDER

It saves a checkpoint there: the published SmolVLM2 and its tokenizer, under a new action network. Then it
checks the actions, and times both from two raw frames to actions, in turns. It needs `lerobot[smolvla]`.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot_recordings import IMAGES, STATE, features, statistics_for
from record_smolvla import stand_ins
from recordings import array, draw_observation, image

from qi_server import Policy
from qi_server.checks.record_reference import open_lerobot

CAMERAS, TURNS = ("top", "wrist"), 9
TASK = "pick up the black bowl between the plate and the ramekin and place it on the plate, please"


def save(folder: Path) -> None:
    config = make_policy_config("smolvla", **features(CAMERAS, 8, 7), load_vlm_weights=True)
    for part in (
        get_policy_class("smolvla")(config),
        *make_pre_post_processors(config, dataset_stats=statistics_for(config)),
    ):
        part.save_pretrained(folder)


@cache
def open_side(name: str, folder: Path, precision: str) -> Callable[[dict], dict]:
    if name == "Qi":
        return Policy.load(folder, device="cpu", precision=precision, self_check=False).infer
    with stand_ins():
        stack = open_lerobot(str(folder), "cpu")
    # LeRobot loads this checkpoint in bf16, but for a few projections.
    if precision == "fp32":
        stack.module.float()
    return lambda observation: stack.act(observation, observation["noise"])


def take_turn(name: str, folder: Path, precision: str) -> tuple[float, np.ndarray]:
    outline = {IMAGES + camera: image(480, 640, 3) for camera in CAMERAS} | {STATE: array("normal", 8)}
    observation = draw_observation(outline | {"noise": array("normal", 50, 32), "task": TASK}, "compare")
    infer, started = open_side(name, folder, precision), time.perf_counter()
    actions = infer(observation)["actions"]
    return time.perf_counter() - started, actions


def main(folder: Path) -> None:
    if not folder.exists():
        with stand_ins():
            save(folder)
    exact = None
    for precision in ("fp32", "bf16"):
        # In one process, each side's threads would slow the other's.
        sides = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in ("LeRobot", "Qi")}
        turns = [
            {name: side.submit(take_turn, name, folder, precision).result() for name, side in sides.items()}
            for _ in range(1 + TURNS)
        ]
        exact = turns[0]["LeRobot"][1] if exact is None else exact
        for name, side in sides.items():
            seconds = np.median([turn[name][0] for turn in turns[1:]])
            error = np.abs(turns[0][name][1] - exact).max()
            print(f"{name} in {precision}: {seconds:.2f} s, off by {error:.2g}")
            side.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
