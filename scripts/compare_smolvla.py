"""Compares full-size SmolVLA with LeRobot's on this CPU: python scripts/compare_smolvla.py FOLDER

It saves a checkpoint there: the published SmolVLM2 and its tokenizer, under a new action network. Then it
checks the actions, and times both from two raw frames to actions, in turns. It needs `lerobot[smolvla]`.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot_recordings import IMAGES, STATE, features, statistics_for
from record_smolvla import stand_ins
from recordings import array, draw_observation, image

from qi_server import Policy
from qi_server.checks.record_reference import open_lerobot

CAMERAS, TURNS = ("top", "wrist"), 5
TASK = "pick up the black bowl between the plate and the ramekin and place it on the plate, please"


def save(folder: Path) -> None:
    config = make_policy_config("smolvla", **features(CAMERAS, 8, 7), load_vlm_weights=True)
    for part in (
        get_policy_class("smolvla")(config),
        *make_pre_post_processors(config, dataset_stats=statistics_for(config)),
    ):
        part.save_pretrained(folder)


def seconds(run: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    return time.perf_counter() - wall, time.process_time() - cpu


def main(folder: Path) -> None:
    outline = {IMAGES + name: image(480, 640, 3) for name in CAMERAS} | {STATE: array("normal", 8)}
    observation = draw_observation(outline | {"noise": array("normal", 50, 32), "task": TASK}, "compare")
    with stand_ins():
        if not folder.exists():
            save(folder)
        stack = open_lerobot(str(folder), "cpu")
    actions = {}
    # LeRobot loads this checkpoint in bf16, but for a few projections.
    for precision in ("bf16", "fp32"):
        if precision == "fp32":
            stack.module.float()
        policy = Policy.load(folder, device="cpu", precision=precision, self_check=False)
        runs = {
            "LeRobot": lambda: stack.act(observation, observation["noise"]),
            "Qi": partial(policy.infer, observation),
        }
        actions |= {(name, precision): run()["actions"] for name, run in runs.items()}
        turns = [[seconds(run) for run in runs.values()] for _ in range(TURNS)]
        for name, (wall, cpu) in zip(runs, np.median(turns, 0), strict=True):
            print(f"{name} in {precision}: {wall:.2f} s, and {cpu:.2f} s of CPU time")
    for (name, precision), chunk in actions.items():
        print(
            f"{name} in {precision} is off by at most {np.abs(chunk - actions['LeRobot', 'fp32']).max():.2g}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
