"""Importing what an optional extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from qi_models.errors import LoadError


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LoadError(
            f"{purpose} needs {error.name}; in Qi's clone, run pip install '.[{extra}]'"
        ) from error
