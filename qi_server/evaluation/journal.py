"""The episodes finished so far, as lines of JSON, from which an interrupted evaluation resumes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from qi_models.errors import LoadError
from qi_server.evaluation.episode import Outcome

ROUNDING = 0.05
"""How far a server's kernels may move a chunk from one start to the next, as a share of its size."""


class Heading(BaseModel):
    qi_eval: Literal[1] = 1
    conditions: dict[str, Any]
    chunk: list[list[float]]
    """The answer to one fixed observation. It tells apart checkpoints whose metadata is the same."""

    def difference(self, other: "Heading") -> str | None:
        for name in self.conditions | other.conditions:
            if (mine := self.conditions.get(name)) != (theirs := other.conditions.get(name)):
                return f"{name} {mine}, not {theirs}"
        chunk, size = np.array(self.chunk), np.linalg.norm(self.chunk)
        is_same = (
            chunk.shape == np.shape(other.chunk) and np.linalg.norm(chunk - other.chunk) <= ROUNDING * size
        )
        return None if is_same else "a model that answers differently"


class Journal:
    def __init__(self, path: Path, heading: Heading) -> None:
        self.path, self.outcomes = path, dict[tuple[str, int], Outcome]()
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            saved = path.read_bytes() if path.exists() else b""
            if saved:
                self._resume(saved, heading)
            else:
                self._append(heading.model_dump_json())

    def add(self, outcome: Outcome) -> None:
        self.outcomes[outcome.task, outcome.episode] = outcome
        with self._errors():
            self._append(json.dumps(outcome._asdict()))

    def _resume(self, saved: bytes, heading: Heading) -> None:
        first, *lines = saved.decode("utf-8-sig").split("\n")
        if difference := Heading.model_validate_json(first).difference(heading):
            raise LoadError(
                f"{self.path} is from a run with {difference}: delete it, or name other --results"
            )
        if saved.endswith(b"}"):
            self._append("")
        elif lines and (cut_short := lines.pop()):
            os.truncate(self.path, len(saved) - len(cut_short.encode()))
        for outcome in map(TypeAdapter(Outcome).validate_json, filter(str.strip, lines)):
            self.outcomes[outcome.task, outcome.episode] = outcome

    def _append(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(f"{self.path}: {error.strerror}; name other --results") from error
        except (UnicodeError, ValidationError) as error:
            raise LoadError(f"{self.path} is not what qi eval writes: UTF-8 results, version 1") from error
