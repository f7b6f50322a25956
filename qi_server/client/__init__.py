"""Clients for a Qi server. None of them needs torch."""

from qi_server.client.asking import Connection, connect
from qi_server.client.common import Refused
from qi_server.client.controller import AsyncController, Controller
from qi_server.client.planner import Report
from qi_server.client.stream import Stream, open_stream

__all__ = [
    "AsyncController",
    "Connection",
    "Controller",
    "Refused",
    "Report",
    "Stream",
    "connect",
    "open_stream",
]
