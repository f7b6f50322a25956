"""The episodes finished so far, as lines of JSON, from which an interrupted evaluation resumes."""

import json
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
            lines = path.read_text("utf-8-sig").split("\n") if path.exists() else []
            if any(lines):
                self._read(lines, heading)
            # Written afresh, without the line that an interruption may have cut short.
            kept = [heading.model_dump_json() + "\n", *map(_line, self.outcomes.values())]
            (draft := path.with_name(f"{path.name}.new")).write_text("".join(kept), "utf-8")
            draft.replace(path)

    def add(self, outcome: Outcome) -> None:
        self.outcomes[outcome.task, outcome.episode] = outcome
        with self._errors(), self.path.open("a", encoding="utf-8") as file:
            file.write(_line(outcome))

    def _read(self, lines: list[str], heading: Heading) -> None:
        if difference := Heading.model_validate_json(lines[0]).difference(heading):
            raise LoadError(
                f"{self.path} is from a run with {difference}: delete it, or name other --results"
            )
        whole = lines[1:] if lines[-1].endswith("}") else lines[1:-1]
        for outcome in map(TypeAdapter(Outcome).validate_json, filter(str.strip, whole)):
            self.outcomes[outcome.task, outcome.episode] = outcome

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(f"{self.path}: {error.strerror}; name other --results") from error
        except (UnicodeError, ValidationError) as error:
            raise LoadError(f"{self.path} is not what qi eval writes: UTF-8 results, version 1") from error


def _line(outcome: Outcome) -> str:
    return json.dumps(outcome._asdict()) + "\n"
