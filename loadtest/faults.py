"""Clients that misbehave, and a server that dies."""

import asyncio
import random
import socket
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from websockets.asyncio.client import ClientConnection
from websockets.asyncio.client import connect as connect_raw
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import Frame, Opcode
from websockets.typing import Subprotocol

from loadtest.target import PATIENCE_SECONDS, OwnServer, Target, api_key, wait_until
from qi_server import wire
from qi_server.client import Controller, Refused, connect
from qi_server.samples import sample_observation

STREAM = Subprotocol("qi.stream.v1")
UNREAD_ANSWERS = 1_000_000
HELD = ("qi_clients", "process_open_fds")
"""What must return to its level once a fault's clients are gone."""


class Broke(Exception):
    """The server did not take a fault as it should."""


class Faults:
    def __init__(self, target: Target, clients: int, frame: tuple[int, int] | None) -> None:
        self.target, self.clients, self.metadata = target, clients, target.metadata()
        self.observation = sample_observation(self.metadata["inputs"], 0, frame=frame) | {"seed": 0}
        if prompts := self.metadata.get("prompts"):
            self.observation["prompt"] = prompts[0]
        self._expected = self._actions()

    def of_clients(self) -> dict[str, Callable[[], dict[str, float]]]:
        faults = (self.slow_reader, self.half_sent_message, self.garbage, self.vanishing_clients)
        return {fault.__name__.replace("_", " "): partial(self._survive, fault) for fault in faults}

    async def slow_reader(self) -> None:
        """Reads nothing. After some observations it sends what is quickly refused, until it is cut off."""
        refused = wire.pack({"type": "reset", "unknown field " * 5: 0})
        async with self._client(streaming=True) as client:
            client.transport.pause_reading()
            with suppress(ConnectionClosed):
                for number in range(UNREAD_ANSWERS):
                    await client.send(self._message(True, number) if number < 100 else refused)
                    await asyncio.sleep(0)
                raise Broke(f"a client with {UNREAD_ANSWERS} unread answers is still connected")

    async def half_sent_message(self) -> None:
        for streaming in (False, True):
            async with self._client(streaming) as client:
                frame = Frame(Opcode.BINARY, self._message(streaming)).serialize(mask=True)
                client.transport.write(frame[: len(frame) // 2])
                await asyncio.to_thread(self._require_same_actions)

    async def garbage(self) -> None:
        noise = random.Random(0)
        for streaming in (False, True):
            async with self._client(streaming) as client:
                whole = self._message(streaming)
                cut = [whole[: noise.randrange(len(whole))] for _ in range(20)]
                messages: list[str | bytes] = ["text", *cut, *map(noise.randbytes, range(100))]
                for message in messages:
                    await client.send(message)
                    answer = await asyncio.wait_for(client.recv(), PATIENCE_SECONDS)
                    if not isinstance(answer, str) and wire.unpack(answer).get("type") != "error":
                        raise Broke(f"{message!r:.40} was answered with something other than an error")
                client.transport.write(noise.randbytes(4096))  # Not even WebSocket frames.

    async def vanishing_clients(self) -> None:
        """In turn: at once, with a request under way, and after a reply."""
        for number in range(self.clients):
            streaming, stage = bool(number % 2), number % 3
            async with self._client(streaming) as client:
                if stage > 0:
                    await client.send(self._message(streaming))
                if stage > 1:
                    await asyncio.wait_for(client.recv(), PATIENCE_SECONDS)

    def server_killed(self, server: OwnServer, rate_hz: float) -> dict[str, float]:
        """A control loop must hold once its chunk is spent, and move again when the server is back."""

        def moving() -> bool:
            return controller.next_action(self.observation) is not None

        with Controller(server.url, rate_hz=rate_hz, api_key=api_key()) as controller:
            if not wait_until(moving):
                raise Broke("the control loop never got an action")
            server.kill()
            killed = time.monotonic()
            for _ in range(self.metadata["horizon"]):
                moving()
                time.sleep(1 / rate_hz)
            if moving():
                raise Broke("the control loop played more actions than a chunk holds")
            server.start()
            ready = time.monotonic()
            if not wait_until(moving):
                raise Broke("the control loop did not reconnect")
            return {"restart_s": ready - killed, "reconnect_s": time.monotonic() - ready}

    def _survive(self, fault: Callable[[], Awaitable[None]]) -> dict[str, float]:
        def settled() -> bool:
            after.update(self.target.scrape())
            return all(after[name] <= before[name] for name in HELD)

        before = self.target.scrape()
        after = dict(before)
        asyncio.run(asyncio.wait_for(fault(), 600))
        self._require_same_actions()
        if not wait_until(settled):
            raise Broke(", ".join(f"{name} went from {before[name]:g} to {after[name]:g}" for name in HELD))
        change = {name: after[name] - before[name] for name in before}
        refused = {name.split()[1]: n for name, n in change.items() if name.startswith("qi_errors") and n}
        return refused | {"anonymous_growth_mb": change["qi_anonymous_memory_bytes"] / 1e6}

    @asynccontextmanager
    async def _client(self, streaming: bool) -> AsyncIterator[ClientConnection]:
        """It leaves with a TCP reset, and no goodbye."""
        client = await connect_raw(
            self.target.url,
            subprotocols=[STREAM] if streaming else None,
            additional_headers={"Authorization": f"Api-Key {key}"} if (key := api_key()) else None,
            ping_interval=None,
            proxy=None,
        )
        raw = client.transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        try:
            await asyncio.wait_for(client.recv(), PATIENCE_SECONDS)
            yield client
        finally:
            client.transport.abort()

    def _message(self, streaming: bool, number: int = 0) -> bytes:
        observe = {"type": "observe", "id": number, "observation": self.observation}
        return wire.pack(observe if streaming else self.observation)

    def _actions(self) -> Any:
        with connect(self.target.url, api_key(), PATIENCE_SECONDS) as client:
            return client.infer(self.observation)["actions"]

    def _require_same_actions(self) -> None:
        if not np.array_equal(self._actions(), self._expected):
            raise Broke("the same observation and seed now give other actions")


def attempt(name: str, fault: Callable[[], dict[str, float]]) -> dict[str, Any]:
    outcome = {"name": name, "began": time.monotonic(), "failure": None, "figures": {}}
    try:
        return outcome | {"figures": fault()}
    except (Broke, Refused, OSError, WebSocketException, asyncio.TimeoutError) as error:
        return outcome | {"failure": str(error) or type(error).__name__}
