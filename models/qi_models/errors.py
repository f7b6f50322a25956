"""Errors whose message is meant for the user, whole and without a traceback."""

from typing import Literal

Cause = Literal[
    "malformed",
    "too_large",
    "missing_input",
    "invalid_input",
    "invalid_output",
    "delay_too_long",
    "unavailable",
]


class LoadError(Exception):
    """The model cannot be served as asked."""


class RequestError(ValueError):
    """One request gets no actions. The next is unaffected."""

    def __init__(self, message: str, cause: Cause = "invalid_input") -> None:
        super().__init__(message)
        self.cause = cause


class Undecodable(RequestError):
    """The model ran as it should, and its tokens are no action chunk."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"actions: the model's tokens are no action chunk: {fault}", "invalid_output")
