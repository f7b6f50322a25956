"""What stands behind every transport: the queue to the policy's thread, the key check, readiness and metrics."""

import asyncio
import hmac
import logging
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import torch

from qi_models.errors import RequestError
from qi_server.metrics import Metrics
from qi_server.policy import Policy
from qi_server.settings import ServerSettings

log = logging.getLogger(__name__)


class InferenceFailed(Exception):
    """The fault is the server's, not the request's."""


class Service:
    def __init__(self, policy: Policy, settings: ServerSettings) -> None:
        self.policy, self.settings = policy, settings
        self.metrics = Metrics(
            policy.metadata, torch.cuda.memory_reserved if policy.backend.gpu else lambda: 0
        )
        self.ready = True
        self._worker = ThreadPoolExecutor(1, "qi-engine")

    def admits(self, authorizations: list[str]) -> bool:
        if not self.settings.api_key:
            return True
        key = self.settings.api_key.get_secret_value()
        accepted = [f"{scheme} {key}".encode() for scheme in ("Api-Key", "Bearer")]
        given = [value.encode(errors="surrogateescape") for value in authorizations]
        if any(hmac.compare_digest(value, expected) for value in given for expected in accepted):
            return True
        self.metrics.errors["unauthorized"].inc()
        return False

    async def infer(self, observation: Any) -> tuple[dict[str, Any], float]:
        """The reply, and the seconds that the request waited for its turn."""
        submitted = perf_counter()

        def work() -> tuple[dict[str, Any], float]:
            waited = perf_counter() - submitted
            return self.policy.infer(observation), waited

        try:
            result = await asyncio.get_running_loop().run_in_executor(self._worker, work)
        except RequestError:
            raise
        except Exception as error:
            log.exception("Inference failed")
            self.ready = False
            raise InferenceFailed(
                f"the server failed with {type(error).__name__}; its log has the details"
            ) from error
        self.ready = True
        return result

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
