"""One episode. The simulator waits for the server, so a result does not depend on the machine's speed."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qi_models.errors import LoadError
from qi_server.evaluation.suite import Metadata, Scene, Task

Infer = Callable[[Mapping[str, Any]], Mapping[str, Any]]
Actions = NDArray[np.float64]


@dataclass(frozen=True)
class Rules:
    max_steps: int
    seed: int = 7
    replan: int = 5
    delay: int = 0
    """The steps between an observation and its chunk, during which the chunk before goes on."""
    chunking: bool = True
    blackout: bool = False

    def check(self, metadata: Metadata) -> None:
        if self.delay > self.replan:
            raise LoadError(f"--delay {self.delay} needs a --replan of at least as much")
        if self.replan + self.delay > metadata["horizon"]:
            raise LoadError(
                f"--replan {self.replan} and --delay {self.delay} need {self.replan + self.delay} actions, "
                f"and a chunk has {metadata['horizon']}"
            )
        if self.delay and self.chunking and metadata["chunking"] == "none":
            raise LoadError("this model has no real-time chunking: add --no-chunking")


class Outcome(NamedTuple):
    task: str
    episode: int
    success: bool
    steps: int


def play(
    scene: Scene, infer: Infer, task: Task, episode: int, rules: Rules, watch: Callable[[], Any] | None = None
) -> Outcome:
    scene.reset(episode)
    actions = _actions(scene, infer, task, episode, rules)
    for steps, action in enumerate(islice(actions, rules.max_steps), 1):
        success = scene.step(action)
        if watch:
            watch()
        if success:
            return Outcome(task.name, episode, True, steps)
    return Outcome(task.name, episode, False, rules.max_steps)


def _actions(scene: Scene, infer: Infer, task: Task, episode: int, rules: Rules) -> Iterator[Actions]:
    calls = count()

    def ask(**motion: Any) -> Actions:
        seen = scene.observe()
        if rules.blackout:
            seen |= {key: np.zeros_like(array) for key, array in seen.items() if array.ndim == 3}
        seed = zlib.crc32(f"{rules.seed} {task.name} {episode} {next(calls)}".encode())
        return infer({**seen, "prompt": task.prompt, "seed": seed, **motion})["actions"]

    # The robot stands still until its first chunk comes, so none of that one is late.
    chunk, late = ask(), 0
    while True:
        yield from chunk[late : rules.replan]
        committed, late = chunk[rules.replan :], rules.delay
        motion = {"last_action": chunk[rules.replan - 1], "previous_actions": committed}
        if late and rules.chunking:
            motion |= {"committed_actions": committed, "inference_delay": late}
        chunk = ask(**motion)
        yield from committed[:late]
