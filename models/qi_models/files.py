"""Reading a checkpoint's small files, with errors that name the file and the cause."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tomlkit
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator
from tomlkit.exceptions import TOMLKitError

from qi_models.errors import LoadError

T = TypeVar("T")
UsualEpsilon = Annotated[float, Field(ge=1e-6, le=1e-6)]
"""Of a norm whose kernel takes no other."""
Halves = list[Annotated[float, Field(ge=0.5, le=0.5)]]
"""The means and deviations that map pixels to [-1, 1]."""


class Stored(BaseModel):
    """Part of a training stack's file. Unknown keys are skipped; a known one in another case is refused."""

    @model_validator(mode="before")
    @classmethod
    def _check_spelling(cls, content: Any) -> Any:
        for key in content if isinstance(content, dict) else ():
            if key not in cls.model_fields and key.strip().lower() in cls.model_fields:
                raise ValueError(f"write {key!r} as {key.strip().lower()!r}")
        return content


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "qi"


def read_json(path: Path, schema: type[T]) -> T:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    return validate(content, schema, str(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomlkit.parse(path.read_text("utf-8-sig")).unwrap()
    except (OSError, UnicodeError, TOMLKitError) as error:
        raise LoadError(f"{path} cannot be read as TOML in UTF-8: {error}") from error


def validate(content: Any, schema: type[T], source: str) -> T:
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        raise LoadError(f"{source}: {describe(error)}") from error


def describe(error: ValidationError) -> str:
    faults = ((".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()[:5])
    return "; ".join(f"{place}: {message}" if place else message for place, message in faults)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def stamp(paths: Iterable[Path]) -> str:
    """Changes when any of the files is rewritten or replaced."""
    facts = [(str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} is there twice")
        content[key] = value
    return content
