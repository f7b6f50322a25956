"""Finding a checkpoint's files, and reading the small ones."""

import json
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from pydantic import TypeAdapter, ValidationError

from qi_models.errors import LoadError

T = TypeVar("T")


def fetch_checkpoint(name: str) -> Path:
    """A folder as it is, or a hub id's, downloaded if need be."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise LoadError(f"{name} is a file; give the checkpoint's folder")
    if name.count("/") != 1 or name.startswith(("/", ".", "~")):
        raise LoadError(f"{name}: no such folder (a model is a folder, a hub id or random:FAMILY)")
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.model"])
        )
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        raise LoadError(
            f"{name} is no folder here, and the hub did not give it: {first_line(error)}"
        ) from error


def read_json(path: Path, schema: type[T]) -> T:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    return validate(content, schema, str(path))


def validate(content: Any, schema: type[T], source: str) -> T:
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        raise LoadError(f"{source}: {describe(error)}") from error


def describe(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
