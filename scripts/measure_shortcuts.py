"""Measures the demo policy under each shortcut, for docs/shortcuts.md: python scripts/measure_shortcuts.py

It needs the `metaworld` extra. Name rows to measure only those.
"""

import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qi_server import Policy
from qi_server.evaluation.episode import Rules, play
from qi_server.evaluation.metaworld import open_suite
from qi_server.evaluation.run import Evaluation, Server
from qi_server.evaluation.suite import Suite, Task
from qi_server.server import serving
from qi_server.settings import ServerSettings

RULES, COMPARED_EPISODES = Rules(max_steps=200), 2
ROWS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "baseline": ({}, {}),
    "blackout": ({}, {"blackout": True}),
    "fp8": ({"precision": "fp8"}, {}),
    "int8": ({"precision": "int8"}, {}),
    "dit-cache": ({"dit_cache": True}, {}),
    "2-steps": ({"steps": 2}, {}),
    "1-step": ({"steps": 1}, {}),
    "warm-start": ({"steps": 1, "warm_start": RULES.replan}, {}),
    "fp8-1-step": ({"precision": "fp8", "steps": 1}, {}),
    "replan-10": ({}, {"replan": 10}),
    "delay-4": ({}, {"delay": 4, "chunking": False}),
    "delay-4-chunking": ({}, {"delay": 4}),
    "delay-10": ({}, {"replan": 10, "delay": 10, "chunking": False}),
    "delay-10-chunking": ({}, {"replan": 10, "delay": 10}),
}
"""The server's settings, and the evaluation's."""


def compare(suite: Suite, task: Task, server: Server, baseline: Policy, rules: Rules) -> list[Any]:
    """How far the played rows are from the baseline's for the same scene and noise."""
    errors = []
    played = slice(rules.delay, rules.delay + rules.replan)

    def infer(observation: Any) -> Any:
        reply = client.infer(observation)
        exact = baseline.infer(scene.observe() | {key: observation[key] for key in ("prompt", "seed")})
        errors.append((reply["actions"] - exact["actions"])[played])
        return reply

    with closing(suite.open_scene(task.name, rules.seed, baseline.metadata)) as scene:
        for episode in range(COMPARED_EPISODES):
            with server.connect() as client:
                play(scene, infer, task, episode, rules)
    return errors


def main(names: list[str]) -> None:
    suite, baseline = open_suite(), Policy.load("demo", device="cpu")
    print("| Row | Action error | Success | 95% interval | Steps |")
    for name in names or ROWS:
        settings, changes = ROWS[name]
        policy, rules = Policy.load("demo", device="cpu", **settings), replace(RULES, **changes)
        with serving(policy, ServerSettings(port=0)) as url, tempfile.TemporaryDirectory() as cache:
            result = Evaluation(suite, Server(url), rules, suite.episodes).run(None, Path(cache), "demo")
            compared = [compare(suite, task, Server(url), baseline, rules) for task in suite.tasks]
        error = np.sqrt(np.mean(np.concatenate(compared) ** 2))
        low, high = result["interval"]
        print(
            f"| {name} | {error:.3f} | {result['successes']} of {result['episodes']} "
            f"| {low:.1%} to {high:.1%} | {result['steps_to_success'] or 0:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
