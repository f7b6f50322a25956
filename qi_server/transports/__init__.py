"""The transports beside WebSocket. Each is off until it has a port, and needs an extra."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import TYPE_CHECKING

from qi_models.extras import needing_extra
from qi_server.access import Port

if TYPE_CHECKING:
    from qi_server.service import Service

EXTRAS = {"rest": "rest", "grpc": "grpc", "lerobot": "grpc", "groot": "zmq"}
"""For each module, which the setting NAME_port turns on."""
Listen = Callable[["Service", Port], AbstractAsyncContextManager[None]]


def load_transports(names: Iterable[str]) -> dict[str, Listen]:
    transports = {}
    for name in names:
        with needing_extra(EXTRAS[name], f"--{name}-port"):
            transports[name] = import_module(f"{__name__}.{name}").listen
    return transports
