"""openpi's protocol: the client sends one observation, and waits for its reply."""

from time import perf_counter

from websockets.asyncio.server import ServerConnection
from websockets.frames import CloseCode

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.scheduler import Dropped, Outcome, Refusal, Session
from qi_server.service import Service


async def answer_in_turn(service: Service, connection: ServerConnection) -> None:
    session = Session()
    previous: dict[str, float] = {}
    async for message in connection:
        received = perf_counter()
        service.metrics.requests.inc()
        outcome: Outcome
        try:
            observation = wire.unpack(message)
        except RequestError as error:
            outcome = Refusal.of(error)
        else:
            decoded = perf_counter()
            outcome = await service.ask(session, observation)

        if isinstance(outcome, Dropped):
            await connection.close(CloseCode.GOING_AWAY)
        elif isinstance(outcome, Refusal):
            service.metrics.errors[outcome.cause].inc()
            await connection.send(outcome.message)
        else:
            timing = {"infer_ms": 1e3 * (perf_counter() - decoded), **previous}
            await connection.send(wire.pack(outcome.reply() | {"server_timing": timing}))
            seconds = outcome.timing(received, decoded)
            service.count(outcome, seconds)
            previous = {"prev_total_ms": 1e3 * seconds["total"]}
