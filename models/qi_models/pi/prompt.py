"""The token ids that each training stack makes of a task and a normalised state."""

from collections.abc import Callable

import numpy as np

from qi_models.interface import Floats
from qi_models.tokenizer import Tokenizer

PALIGEMMA = "google/paligemma-3b-pt-224"
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]

PromptFormat = Callable[[Tokenizer, str, Floats], list[int]]


def with_state(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    """pi0.5, in both stacks. A value below -1 is written as -1."""
    bins = " ".join(map(str, (BIN_EDGES.searchsorted(state, "right") - 1).tolist()))
    return [tokenizer.bos, *tokenizer.encode(f"Task: {_clean(task)}, State: {bins};\nAction: ")]


def with_padded_state(width: int) -> PromptFormat:
    """LeRobot 0.4's pi0.5."""
    return lambda tokenizer, task, state: with_state(
        tokenizer, task, np.pad(state, (0, max(0, width - len(state))))
    )


def openpi_task(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(_clean(task)), *tokenizer.encode("\n")]


def lerobot_task(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(task.removesuffix("\n") + "\n")]


def _clean(task: str) -> str:
    return task.strip().replace("_", " ").replace("\n", " ")
