"""Qi: a real-time policy server for robots."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qi_server.policy import Policy

__all__ = ["Policy"]


def __getattr__(name: str) -> Any:
    """`Policy` brings in torch, which a robot that only runs the client does not have."""
    if name != "Policy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from qi_server.policy import Policy

    return Policy
