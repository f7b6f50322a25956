"""What a policy tries before it is ready."""

from concurrent import futures
from contextlib import ExitStack
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from qi_models.errors import LoadError, RequestError, Undecodable
from qi_models.interface import Model
from qi_server.engine import Warm
from qi_server.progress import Report
from qi_server.slots import BATCHES

if TYPE_CHECKING:
    from qi_server.policy import Policy


def learn_prompts(model: Model, prompts: list[str], report: Report) -> None:
    try:
        while model.learn_prompts and (future := model.learn_prompts(prompts)):
            while not futures.wait([future], timeout=1).done:
                report("Encoding prompts", 0, 1)
            future.result()
    except RequestError as error:
        raise LoadError(f"the tasks cannot be encoded: {error}") from error


def require_warm_start(policy: "Policy") -> None:
    """A network with its own schedule built in would take the guess for pure noise."""
    engine, call = policy.engine, policy.model.processor.encode(policy.reader.read(policy.sample))
    with policy.backend.active():
        engine.upload(call)
        cold, warm = engine.run(call.variant), engine.run(Warm(call.variant))
    if np.array_equal(cold, warm):
        raise LoadError(f"warm_start: this {policy.model.family} model has no such steps")


def time_batches(policy: "Policy", size: int) -> list[float]:
    """The seconds of each of a few, which take the way of real calls."""
    seconds = []
    with ExitStack() as held:
        for turn in range(BATCHES):
            requests = [held.enter_context(policy.prepare(policy.sample)) for _ in range(size)]
            for request in requests:
                policy.steer(request)
                if turn:
                    request.slot.send_ahead()
            started = perf_counter()
            for result in policy.run(requests):
                # A trained model may make nothing of made-up frames.
                if isinstance(result, Exception) and not isinstance(result, Undecodable):
                    raise result
            seconds.append(perf_counter() - started)
    return seconds
