"""LeRobot's async client. Each connection is a robot of its own, and the model is the one being served."""

import asyncio
import io
import logging
import pickle
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import grpc

from qi_models.errors import RequestError
from qi_models.interface import Floats
from qi_server.access import DEAD_PEER_MS, Port
from qi_server.calls import Chunk
from qi_server.fields import read_count
from qi_server.jobs import Dropped, Outcome, Refusal, Session
from qi_server.service import Service
from qi_server.transports.naming import Naming
from qi_server.transports.pickles import Object, read_pickle, to_numpy
from qi_server.transports.rpc import Context, abort, compile_proto, grpc_server, parse

log = logging.getLogger(__name__)

NAME = "transport.AsyncInference"
WAIT_SECONDS = 2
"""After this, `GetActions` answers with nothing, and the client asks again."""
STATE, IMAGES = "observation.state", "observation.images."
NOT_SET_UP = Refusal("invalid_input", "this connection has sent no policy instructions; restart the client")
proto = compile_proto("lerobot")


class Setup(NamedTuple):
    joints: list[str]
    cameras: dict[str, str]
    """For each of the robot's names, the checkpoint's."""
    actions_per_chunk: int


class Timed(NamedTuple):
    timestamp: float
    timestep: int
    must_go: bool
    observation: dict[str, Any]


@dataclass
class Robot:
    setup: Setup
    session: Session
    leave: ExitStack
    expiry: asyncio.TimerHandle | None = None
    timestep: int | None = None
    """Of the last observation that was taken."""
    answers: asyncio.Queue[bytes | Refusal] = field(default_factory=asyncio.Queue)
    """At most the newest."""
    is_waiting: bool = False


@asynccontextmanager
async def listen(service: Service, port: Port) -> AsyncIterator[None]:
    inference = AsyncInference(service)
    methods: dict[str, Any] = {
        "Ready": grpc.unary_unary_rpc_method_handler(inference.ready),
        "SendPolicyInstructions": grpc.unary_unary_rpc_method_handler(inference.set_up),
        "SendObservations": grpc.stream_unary_rpc_method_handler(inference.observe),
        "GetActions": grpc.unary_unary_rpc_method_handler(inference.get_actions),
    }
    async with grpc_server(service.settings, port, NAME, methods) as server:
        await server.start()
        yield


class AsyncInference:
    def __init__(self, service: Service) -> None:
        self._service, self._naming = service, Naming(service.policy.reader)
        self._robots: dict[str, Robot] = {}

    async def ready(self, _: bytes, context: Context) -> bytes:
        self._forget(context.peer())
        return b""

    async def set_up(self, data: bytes, context: Context) -> bytes:
        service, peer = self._service, context.peer()
        self._forget(peer)
        if refusal := service.admit(None):
            await abort(context, refusal)
        try:
            setup = read_setup(parse(proto.Pickle, data).data, service.metadata)
        except RequestError as error:
            await abort(context, service.refuse(error))
        self._robots[peer] = Robot(setup, service.new_session(), ExitStack())
        self._robots[peer].leave.enter_context(service.client())
        self._find(peer)
        return b""

    async def observe(self, _: object, context: Context) -> bytes:
        service = self._service
        if not (robot := self._find(context.peer())):
            await abort(context, NOT_SET_UP)
        try:
            data = await self._read_pieces(context)
            received = perf_counter()
            timed = read_observation(data, robot.setup, self._naming)
        except RequestError as error:
            await abort(context, service.refuse(error))
        service.metrics.requests.inc()
        # A robot without actions sends the same timestep at every tick.
        if timed.timestep == robot.timestep and not timed.must_go:
            service.metrics.dropped["superseded"].inc()
        else:
            robot.timestep = timed.timestep
            answer = partial(self._answer, robot, timed._replace(observation={}), received, perf_counter())
            service.submit(robot.session, timed.observation, answer)
            await asyncio.sleep(0)  # The call starts before the client is woken to hear that it has arrived.
        return b""

    async def get_actions(self, _: bytes, context: Context) -> bytes:
        if not (robot := self._find(context.peer())):
            await asyncio.sleep(WAIT_SECONDS)  # The client asks again at once, whatever the answer.
            await abort(context, NOT_SET_UP)
        if robot.is_waiting:
            # gRPC lets the clients of one process share a connection, and their actions would be mixed up.
            self._forget(context.peer())
            await abort(
                context, Refusal("invalid_input", "two robots share a connection; give each a process")
            )
        answer: bytes | Refusal = b""
        robot.is_waiting = True
        try:
            answer = await asyncio.wait_for(robot.answers.get(), WAIT_SECONDS)
        except asyncio.TimeoutError:
            robot.timestep = None  # Had its chunk been lost, the robot would wait for ever.
        finally:
            robot.is_waiting = False
        return await abort(context, answer) if isinstance(answer, Refusal) else answer

    async def _read_pieces(self, context: Context) -> bytes:
        data, limit = io.BytesIO(), self._service.settings.max_message_bytes
        while isinstance(message := await context.read(), bytes):
            data.write((piece := parse(proto.Piece, message)).data)
            if data.tell() > limit:
                raise RequestError(f"the observation is over the limit of {limit} bytes", "too_large")
            if piece.state == piece.LAST:  # The stream's end would come a trip through gRPC's threads later.
                break
        return data.getvalue()

    def _answer(self, robot: Robot, timed: Timed, received: float, decoded: float, outcome: Outcome) -> None:
        self._service.count_soon(received, decoded, outcome)
        if isinstance(outcome, Dropped) or robot.session.ended:
            return
        if not robot.answers.empty():
            robot.answers.get_nowait()
        if isinstance(outcome, Chunk):
            data = pickle_actions(outcome.actions[: robot.setup.actions_per_chunk], timed)
            robot.answers.put_nowait(proto.Pickle(data=data).SerializeToString())
        else:
            robot.timestep = None
            robot.answers.put_nowait(outcome)

    def _find(self, peer: str) -> Robot | None:
        """gRPC does not tell when a connection ends, so a robot is forgotten once it has been silent."""
        if robot := self._robots.get(peer):
            if robot.expiry:
                robot.expiry.cancel()
            robot.expiry = asyncio.get_running_loop().call_later(DEAD_PEER_MS / 1e3, self._forget, peer)
        return robot

    def _forget(self, peer: str) -> None:
        if robot := self._robots.pop(peer, None):
            if robot.expiry:
                robot.expiry.cancel()
            self._service.scheduler.end(robot.session)
            robot.leave.close()


def read_setup(data: bytes, metadata: Mapping[str, Any]) -> Setup:
    match read_pickle(data):
        case Object(
            "RemotePolicyConfig",
            _,
            {
                "policy_type": str(family),
                "pretrained_name_or_path": str(path),
                "lerobot_features": {"observation.state": {"names": list(joints)}} as features,
                "actions_per_chunk": int(count),
                "rename_map": dict(renames),
            },
        ) if count > 0 and all(isinstance(name, str) for name in [*joints, *renames.values()]):
            cameras = {key.removeprefix(IMAGES): renames.get(key, key) for key in features if key != STATE}
        case _:
            raise RequestError(
                "the instructions: expected a RemotePolicyConfig of a robot with joints", "malformed"
            )
    if family != metadata["family"]:
        raise RequestError(f"policy_type: got {family!r:.80}, and this server has {metadata['family']}")
    sizes = [array["shape"][0] for array in metadata["inputs"].values() if len(array["shape"]) == 1]
    if len(joints) != sum(sizes):
        raise RequestError(f"{STATE}: the robot has {len(joints)} values, and the model takes {sum(sizes)}")
    for known in (metadata.get("state_names", []), metadata.get("action_names", [])):
        if set(known) == set(joints) and known != joints:
            raise RequestError(f"{STATE}: the model has these joints in another order: {', '.join(known)}")
    log.info("A LeRobot client asks for %.200r, and gets the model being served", path)
    return Setup(joints, cameras, count)


def read_observation(data: bytes, setup: Setup, naming: Naming) -> Timed:
    match read_pickle(data):
        case Object(
            "TimedObservation",
            _,
            {
                "timestamp": float(timestamp),
                "timestep": step,
                "observation": dict(raw),
                "must_go": bool(must_go),
            },
        ):
            pass
        case _:
            raise RequestError("the observation: expected a TimedObservation", "malformed")
    if missing := [name for name in (*setup.joints, *setup.cameras) if raw.get(name) is None]:
        raise RequestError(f"{missing[0]:.80}: missing, though the robot's features have it", "missing_input")
    fields = naming.cameras((key, to_numpy(name, raw[name])) for name, key in setup.cameras.items())
    fields |= naming.state([(f"{name:.80}", to_numpy(name, raw[name]), 1) for name in setup.joints])
    # The client's default is an empty task, which stands for none.
    return Timed(timestamp, read_count("timestep", step), must_go, fields | {"task": raw.get("task") or None})


def pickle_actions(actions: Floats, timed: Timed) -> bytes:
    """A list of `TimedAction(timestamp, timestep, torch.tensor(row))`, written without LeRobot."""

    def value(item: object) -> bytes:
        return pickle.dumps(item, protocol=2)[2:-1]  # Without the header and the end.

    action, tensor = b"clerobot.async_inference.helpers\nTimedAction\n", b"ctorch\ntensor\n"
    call_with_one, call_with_three = pickle.TUPLE1 + pickle.REDUCE, pickle.TUPLE3 + pickle.REDUCE
    start = action + value(timed.timestamp)
    rows = (
        start + value(step) + tensor + value(row) + call_with_one + call_with_three
        for step, row in enumerate(actions.tolist(), timed.timestep)
    )
    return b"".join([pickle.MARK, *rows, pickle.LIST, pickle.STOP])
