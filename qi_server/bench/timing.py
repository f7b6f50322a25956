"""Timing calls, here or from a client in another process, which starts quickly for importing no torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from time import perf_counter
from typing import Any

from qi_server.client import connect

WARM_UP_CALLS = 10
Observations = Sequence[Mapping[str, Any]]


def time_calls(
    infer: Callable[[Mapping[str, Any]], Any], observations: Observations, calls: int
) -> list[float]:
    """Milliseconds for each call."""
    times = []
    for observation in islice(cycle(observations), WARM_UP_CALLS + calls):
        started = perf_counter()
        infer(observation)
        times.append(1e3 * (perf_counter() - started))
    return times[WARM_UP_CALLS:]


def time_round_trips(url: str, observations: Observations, calls: int) -> list[float]:
    with connect(url) as client:
        return time_calls(client.infer, observations, calls)


def median_interval(times: Sequence[float]) -> tuple[float, float]:
    """95% confidence, from order statistics, so it assumes no distribution."""
    ordered = sorted(times)
    rank = max(0, math.floor(len(times) / 2 - 0.98 * math.sqrt(len(times))) - 1)
    return ordered[rank], ordered[-1 - rank]
