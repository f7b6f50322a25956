"""`qi serve`: the life of the process, from its first checks to its exit status."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from time import sleep

from qi_models.errors import LoadError
from qi_server import realtime, systemd
from qi_server.access import bind
from qi_server.settings import Settings

log = logging.getLogger(__name__)

STOP_SECONDS = 4.0


def run_daemon(model: str, settings: Settings) -> None:
    systemd.loading("Starting")
    realtime.reserve_cpus(settings)
    _exit_on_signals()
    hangup = threading.Event()
    if settings.weight_updates:
        signal.signal(signal.SIGHUP, lambda *_: hangup.set())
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
        status += others
        log.info("%s", status)
        systemd.ready(status)
        while True:
            sleep(0.2)  # A signal that another thread takes is only handled once this one wakes.
            if hangup.is_set():
                hangup.clear()
                with suppress(LoadError):  # The updater has logged and counted it.
                    policy.update_weights()


def _exit_on_signals() -> None:
    """With status 0, also while loading, and in time even if the GPU hangs."""
    stopping = threading.Event()

    def stop(*_: object) -> None:
        if not stopping.is_set():
            stopping.set()
            systemd.stopping()
            sys.exit(0)

    def abandon() -> None:
        stopping.wait()
        sleep(STOP_SECONDS)
        log.warning("Work still runs %g s after the signal to stop, and is left unfinished", STOP_SECONDS)
        os._exit(0)

    threading.Thread(target=abandon, name="qi-stop", daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
