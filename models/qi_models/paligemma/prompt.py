"""The token ids that each training stack makes of a task and a normalised state."""

import numpy as np

from qi_models.interface import Floats
from qi_models.processor import PromptFormat
from qi_models.tokenizer import Tokenizer

PALIGEMMA = "google/paligemma-3b-pt-224"
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


def with_state(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    """pi0.5, in both stacks."""
    return [tokenizer.bos, *tokenizer.encode(f"{describe(clean(task), state)}Action: ")]


def with_padded_state(format: PromptFormat, width: int) -> PromptFormat:
    """As LeRobot 0.4 writes it."""
    return lambda tokenizer, task, state: format(
        tokenizer, task, np.pad(state, (0, max(0, width - len(state))))
    )


def openpi_task(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(clean(task)), *tokenizer.encode("\n")]


def lerobot_task(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(task.removesuffix("\n") + "\n")]


def openpi_fast(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(describe(task.lower().strip().replace("_", " "), state))]


def lerobot_fast(tokenizer: Tokenizer, task: str, state: Floats) -> list[int]:
    return [tokenizer.bos, *tokenizer.encode(describe(clean(task), state)), tokenizer.bos]


def describe(task: str, state: Floats) -> str:
    """A value below -1 is written as -1."""
    bins = " ".join(map(str, (BIN_EDGES.searchsorted(state, "right") - 1).tolist()))
    return f"Task: {task}, State: {bins};\n"


def clean(task: str) -> str:
    return task.strip().replace("_", " ").replace("\n", " ")
