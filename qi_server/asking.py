"""openpi's protocol: the client sends one observation, and waits for its reply."""

import asyncio
from functools import partial
from time import perf_counter

from websockets.asyncio.server import ServerConnection
from websockets.frames import CloseCode

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.calls import Chunk
from qi_server.jobs import Dropped, Outcome, Refusal
from qi_server.sending import send_now
from qi_server.service import Service


async def answer_in_turn(service: Service, connection: ServerConnection) -> None:
    session, metrics = service.new_session(), service.metrics
    previous: dict[str, float] = {}

    def answer(received: float, decoded: float, outcome: Outcome) -> None:
        """The reply leaves from here, without waiting for the task to wake."""
        if isinstance(outcome, Chunk):
            reply = outcome.reply()
            reply["server_timing"] = {"infer_ms": 1e3 * (perf_counter() - decoded), **previous}
            send_now(connection, wire.pack(reply), metrics)
            previous["prev_total_ms"] = 1e3 * (perf_counter() - received)
        elif isinstance(outcome, Refusal):
            send_now(connection, outcome.message, metrics)
        service.count_soon(received, decoded, outcome)

    while True:
        message = await connection.recv()
        received = perf_counter()
        try:
            observation = wire.unpack(message)
        except RequestError as error:
            send_now(connection, service.refuse(error).message, metrics)
            await asyncio.sleep(0)  # Messages that have piled up must not keep the loop from others.
            continue
        metrics.requests.inc()
        outcome = await service.ask(session, observation, partial(answer, received, perf_counter()))
        if isinstance(outcome, Dropped):
            await connection.close(CloseCode.GOING_AWAY)
