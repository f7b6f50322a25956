"""The order of those that wait: earliest deadline first, but nobody twice while another waits."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from time import perf_counter
from typing import TypeVar


@dataclass(eq=False, kw_only=True)
class Place:
    """A connection's. It is kept until a call starts, so that one which is dropped moves the next ahead."""

    served: float = field(default_factory=perf_counter)
    """When its last call started. A newcomer counts as just served, or reconnecting would jump the line."""
    since: float = math.inf
    due: float = math.inf

    def wait(self, now: float, deadline: float) -> None:
        self.since, self.due = min(self.since, now), min(self.due, deadline)

    def serve(self, now: float) -> None:
        self.served, self.since, self.due = now, math.inf, math.inf


P = TypeVar("P", bound=Place)


def in_order(places: Collection[P]) -> list[P]:
    if len(places) < 2:
        return list(places)
    oldest = min(place.since for place in places)
    return sorted(places, key=lambda place: (place.served > oldest, place.due, place.since))
