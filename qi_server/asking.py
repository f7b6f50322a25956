"""openpi's protocol: the client sends one observation, and waits for its reply."""

import asyncio
from functools import partial
from time import perf_counter

from websockets.asyncio.server import ServerConnection
from websockets.frames import CloseCode

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.calls import Chunk
from qi_server.scheduler import Dropped, Outcome, Refusal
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
            seconds = outcome.timing(received, decoded)
            service.count(outcome, seconds)
            previous["prev_total_ms"] = 1e3 * seconds["total"]
        elif isinstance(outcome, Refusal):
            metrics.errors[outcome.cause].inc()
            send_now(connection, outcome.message, metrics)

    while True:
        message = await connection.recv()
        received = perf_counter()
        metrics.requests.inc()
        try:
            observation = wire.unpack(message)
        except RequestError as error:
            answer(received, received, Refusal.of(error))
            await asyncio.sleep(0)  # Messages that have piled up must not keep the loop from others.
            continue
        if isinstance(
            await service.ask(session, observation, partial(answer, received, perf_counter())), Dropped
        ):
            await connection.close(CloseCode.GOING_AWAY)
