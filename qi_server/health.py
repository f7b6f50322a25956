"""Whether the engine does its work. /readyz and systemd's watchdog both ask here."""

import logging
from time import perf_counter

from qi_models.errors import RequestError, Undecodable

log = logging.getLogger(__name__)


class Health:
    def __init__(self, stall_seconds: float) -> None:
        self.in_doubt = False
        """A call went wrong, and none has gone right since. A known observation tells whose fault it was."""
        self._stall_seconds = stall_seconds
        self._busy_since: dict[object, float] = {}
        self._failure: str | None = None

    def problem(self) -> str | None:
        busy_for = perf_counter() - min(self._busy_since.copy().values(), default=perf_counter())
        return (
            f"An inference has hung for {busy_for:.0f} s" if busy_for > self._stall_seconds else self._failure
        )

    def advances(self, call: object) -> None:
        """The call starts another stage."""
        self._busy_since[call] = perf_counter()

    def rests(self, call: object) -> None:
        self._busy_since.pop(call, None)

    def succeeded(self) -> None:
        self._failure, self.in_doubt = None, False

    def refused(self, error: RequestError) -> None:
        if isinstance(error, Undecodable):
            self.succeeded()
        elif error.cause == "invalid_output":
            self.in_doubt = True

    def failed(self, error: BaseException) -> str:
        """Returns what a client may be told."""
        if not self._failure:
            log.error("Inference failed", exc_info=error)
        self._failure, self.in_doubt = "The last inference failed", True
        return f"the server failed with {type(error).__name__}; its log has the details"
