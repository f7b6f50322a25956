"""The server under test: one that already runs, or one started here."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from qi_server.client import connect

PATIENCE_SECONDS = 30
START_SECONDS = 1800


def api_key() -> str | None:
    return os.environ.get("QI_API_KEY")


def wait_until(condition: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return bool(met)


class Target:
    def __init__(self, url: str) -> None:
        self.url = url

    def metadata(self) -> dict[str, Any]:
        with connect(self.url, api_key(), PATIENCE_SECONDS) as client:
            return client.metadata

    def scrape(self) -> dict[str, float]:
        """Each sample but the histograms' buckets, under its name and its labels' values."""
        return {
            " ".join([sample.name, *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self._get("/metrics"))
            for sample in family.samples
            if "le" not in sample.labels
        }

    def _get(self, path: str) -> str:
        scheme, address, *_ = urlsplit(self.url)
        page = f"{scheme.replace('ws', 'http')}://{address}{path}"
        with build_opener(ProxyHandler({})).open(page, timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()


class OwnServer(Target):
    def __init__(self, model: str, flags: Sequence[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(f"ws://127.0.0.1:{port}")
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self._command = [sys.executable, "-m", "qi_server", "serve", model, *flags, *address]

    def start(self) -> None:
        self._process = subprocess.Popen(self._command)
        if not wait_until(self._is_ready, START_SECONDS):
            raise TimeoutError(f"the server was not ready after {START_SECONDS} s")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise ChildProcessError(f"the server exited with status {self._process.returncode}")
        try:
            return bool(self._get("/readyz"))
        except OSError:
            return False


@contextmanager
def open_target(name: str, flags: Sequence[str]) -> Iterator[Target]:
    if name.startswith(("ws://", "wss://")):
        if flags:
            raise ValueError(f"{' '.join(flags)}: flags for `qi serve` go with a model, not with a URL")
        yield Target(name)
        return
    server = OwnServer(name, flags)
    try:
        server.start()
        yield server
    finally:
        server.kill()
