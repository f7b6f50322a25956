"""`qi serve`: the life of the process, from its first checks to its exit status."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import sleep
from typing import TYPE_CHECKING

from qi_models.errors import LoadError
from qi_server import realtime, systemd
from qi_server.access import bind
from qi_server.fleet.cluster import ray_cluster
from qi_server.fleet.deploying import Fleet, check_fleet, serving_fleet
from qi_server.settings import Settings

if TYPE_CHECKING:
    from qi_server.policy import Policy

log = logging.getLogger(__name__)

STOP_SECONDS, RAY_STOP_SECONDS = 4.0, 15.0


def run_daemon(model: str, settings: Settings) -> None:
    systemd.loading("Starting")
    realtime.reserve_cpus(settings)
    _exit_on_signals(RAY_STOP_SECONDS if settings.replicas else STOP_SECONDS)
    hangup = threading.Event()
    if settings.weight_updates:
        signal.signal(signal.SIGHUP, lambda *_: hangup.set())
    start = _replicas if settings.replicas or settings.ray_address else _one_server
    with start(model, settings) as (status, served):
        log.info("%s", status)
        systemd.ready(status)
        while True:
            sleep(0.2)  # A signal that another thread takes is only handled once this one wakes.
            if served.lost:
                raise LoadError(served.lost)
            if hangup.is_set():
                hangup.clear()
                with suppress(LoadError):  # The updater has logged and counted it.
                    served.update_weights()


@contextmanager
def _one_server(model: str, settings: Settings) -> Iterator[tuple[str, "Policy"]]:
    ports = bind(settings)
    others = "".join(f", {name} at {ports[name].address}" for name in settings.other_ports)
    # Only now, because torch takes seconds to import, and its threads must inherit the CPUs.
    from qi_server.policy import Policy
    from qi_server.server import serving
    from qi_server.transports import load_transports

    load_transports(settings.other_ports)  # A missing extra shows before the model loads.
    policy = Policy(model, settings, systemd.loading)
    with serving(policy, settings, ports) as url:
        status = "Ready at {url}: {family} in {precision} on {device}".format(url=url, **policy.metadata)
        yield status + others, policy


@contextmanager
def _replicas(model: str, settings: Settings) -> Iterator[tuple[str, Fleet]]:
    check_fleet(settings)
    stop = signal.getsignal(signal.SIGTERM)
    with ray_cluster(settings.ray_address):
        signal.signal(signal.SIGTERM, stop)  # Ray has put its own in its place.
        with serving_fleet(model, settings) as fleet:
            yield f"Ready at {fleet.url}: {settings.replicas} replicas", fleet


def _exit_on_signals(seconds: float) -> None:
    """With status 0, also while loading, and in time even if the GPU hangs."""
    stopping = threading.Event()

    def stop(*_: object) -> None:
        if not stopping.is_set():
            stopping.set()
            systemd.stopping()
            sys.exit(0)

    def abandon() -> None:
        stopping.wait()
        sleep(seconds)
        log.warning("Work still runs %g s after the signal to stop, and is left unfinished", seconds)
        os._exit(0)

    threading.Thread(target=abandon, name="qi-stop", daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
