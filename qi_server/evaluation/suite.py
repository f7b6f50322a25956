"""What the evaluation asks of a simulator."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from qi_models.errors import LoadError
from qi_models.extras import needing_extra

Picture = NDArray[np.uint8]
Metadata = Mapping[str, Any]


class Scene(Protocol):
    def reset(self, episode: int) -> None:
        """An episode is the same whichever ran before it."""

    def observe(self) -> dict[str, NDArray[Any]]: ...

    def step(self, action: NDArray[Any]) -> bool:
        """True once the task is done."""

    def picture(self) -> Picture:
        """For people to watch."""

    def close(self) -> None: ...


class Task(NamedTuple):
    name: str
    prompt: str


class Suite(NamedTuple):
    name: str
    tasks: Sequence[Task]
    open_scene: Callable[[str, int, Metadata], Scene]
    """From a task's name, a seed and the server's metadata."""
    episodes: int
    max_steps: int
    action_dim: int
    rate_hz: int
    preset: str | None = None
    max_episodes: int | None = None

    def check(self, episodes: int, max_steps: int) -> None:
        if len(dict(self.tasks)) < len(self.tasks):
            raise LoadError("--task: each may be given once")
        if episodes > (self.max_episodes or episodes):
            raise LoadError(f"--episodes: {self.name} has {self.max_episodes} start states for a task")
        if max_steps > self.max_steps:
            raise LoadError(f"--max-steps: an episode of {self.name} has at most {self.max_steps}")


@contextmanager
def starting(extra: str) -> Iterator[None]:
    """For importing a simulator and making its first pictures, both with no display."""
    backend = os.environ.setdefault("MUJOCO_GL", "egl")
    with needing_extra(extra, "the simulator"):
        try:
            yield
        except ModuleNotFoundError:
            raise
        except Exception as error:  # A missing OpenGL library or asset raises almost anything.
            raise LoadError(
                f"the simulator cannot start with MUJOCO_GL={backend}: {error!r}. "
                "docs/evaluation.md lists what it needs"
            ) from error
