"""The fleet, as the program that starts it sees it."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING, Any

from qi_models.errors import LoadError
from qi_models.extras import needing_extra
from qi_server.access import WEBSOCKET, bind
from qi_server.settings import Settings

if TYPE_CHECKING:
    from qi_server.updates.updater import Source

log = logging.getLogger(__name__)

APPLICATION = "qi"
FOR_ONE_PROCESS = ("record", "cpus", "realtime_priority")
MAX_MESSAGE_MB = 16
"""Ray's proxy takes no more."""


class Fleet:
    lost = None
    """Unlike a policy, never for good: Ray replaces a replica."""

    def __init__(self, url: str, replicas: Any, latest: Any) -> None:
        self.url, self.weights_version = url, 0
        self._replicas, self._latest, self._turn = replicas, latest, threading.Lock()

    def update_weights(self, source: "Source" = None) -> int:
        """As `Policy.update_weights`, on every replica. After a `LoadError`, none has changed."""
        import ray
        from torch import Tensor

        from qi_server.updates import NO_UPDATES

        if not self._latest:
            raise LoadError(NO_UPDATES)
        if isinstance(source, Mapping):
            source = {name: t.detach().cpu() if isinstance(t, Tensor) else t for name, t in source.items()}
        with self._turn:
            # In a list, the reference is passed on, and only the replicas fetch what it stands for.
            update = [ray.put(source)], self.weights_version + 1
            faults = self._replicas.broadcast("update", *update).results(return_exceptions=True)
            if all(faults):
                raise LoadError(str(faults[0]))
            for fault in filter(None, faults):
                log.warning("A replica missed the update, and will catch up or be replaced: %s", fault)
            ray.get(self._latest.set.remote(*update))
            self.weights_version += 1
            return self.weights_version


def check_fleet(settings: Settings) -> tuple[str, int, str]:
    """Refuses what a fleet cannot do, and needs no Ray. Returns the host, port and URL to serve at."""
    if not settings.replicas:
        raise LoadError("a fleet needs replicas: how many, each with a GPU of its own")
    given = [name for name in FOR_ONE_PROCESS if getattr(settings, name)]
    if unfit := given + [f"{name}_port" for name in settings.other_ports]:
        raise LoadError(f"{unfit[0]} is for a single server, and cannot be used with replicas")
    if settings.ray_address and not (settings.api_key or settings.allow_unauthenticated):
        # Where Serve runs already, it keeps the address that it has, whatever `host` says.
        raise LoadError(
            "others may reach a cluster that is joined; set QI_API_KEY, or pass --allow-unauthenticated"
        )
    # A cluster's proxy outlives a fleet, and so may hold the port still.
    port = bind(settings.model_copy(update={"port": 0}) if settings.ray_address else settings)[WEBSOCKET]
    with port.socket:
        host, free, *_ = port.socket.getsockname()
        number = settings.port or free
        return host, number, f"{port.url.rpartition(':')[0]}:{number}"


@contextmanager
def serving_fleet(model: str | PathLike[str], settings: Settings) -> Iterator[Fleet]:
    """Serves for as long as the block lasts, on the Ray cluster that this program is connected to."""
    with needing_extra("ray", "--replicas"):
        import ray
        from ray import serve

    from qi_models.interface import Options
    from qi_models.registry import open_model
    from qi_server.fleet.replica import deployment, start_latest

    if not ray.is_initialized():  # Or Serve would start Ray with its defaults.
        raise LoadError("a fleet needs Ray: start it inside `with ray_cluster():`")
    host, number, url = check_fleet(settings)
    if APPLICATION in serve.status().applications:  # Its robots would be handed to another model.
        raise LoadError(f"this cluster has a fleet already: Serve's application {APPLICATION!r}")
    gpus = _gpus_each(settings, int(ray.cluster_resources().get("GPU", 0)))
    open_model(str(model), Options.among(settings))  # A checkpoint's fault is told once, and plainly.
    tls = {"ssl_certfile": settings.tls_cert, "ssl_keyfile": settings.tls_key or settings.tls_cert}
    options = {name: str(path.resolve()) for name, path in tls.items() if path}
    serve.start(http_options={"host": host, "port": number, **options})
    latest = start_latest() if settings.weight_updates else None
    behind_proxy = {"host": "127.0.0.1", "port": 0, "tls_cert": None, "tls_key": None}
    limit = {"max_message_mb": min(settings.max_message_mb, MAX_MESSAGE_MB)}
    replicas = deployment(settings, gpus).bind(
        str(model), settings.model_copy(update=behind_proxy | limit), latest
    )
    try:
        try:
            handle = serve.run(replicas, name=APPLICATION)
        except RuntimeError as error:
            (failed,) = serve.status().applications[APPLICATION].deployments.values()
            cause = (failed.message or str(error)).strip().splitlines()[-1]  # The end of a traceback.
            raise LoadError(f"the replicas did not start: {cause}") from error
        yield Fleet(url, handle, latest)
    finally:
        serve.delete(APPLICATION)


def _gpus_each(settings: Settings, present: int) -> int:
    if settings.device == "cpu" or (settings.device == "auto" and not present):
        return 0
    each = (1 + settings.guidance_parallel) * settings.tensor_parallel
    if (needed := each * (settings.replicas or 0)) > present:
        raise LoadError(f"replicas: {settings.replicas} need {needed} GPUs, and the cluster has {present}")
    return each
