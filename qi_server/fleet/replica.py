"""One replica: a whole Qi server on a loopback port, which Ray's connections are relayed to."""

import asyncio
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from qi_models.errors import LoadError
from qi_server.fleet.pages import fetch, merge_metrics
from qi_server.fleet.relay import relay
from qi_server.logs import start_logging
from qi_server.policy import Policy
from qi_server.server import serving
from qi_server.settings import Settings

CHECK_SECONDS = 1
SPARE_REQUESTS = 16
"""Beside the connections: for the pages, and so that a full replica refuses a client rather than hold it."""


class Latest:
    """The last update, for a replica that starts after it."""

    def __init__(self) -> None:
        self._update: tuple[list[Any], int] = [], 0

    def set(self, source: list[Any], version: int) -> None:
        self._update = source, version

    def get(self) -> tuple[list[Any], int]:
        return self._update


def start_latest() -> Any:
    """On this program's machine, so that the loss of another does not take it along."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(Latest).options(num_cpus=0, scheduling_strategy=here).remote()


class Replica:
    async def __init__(self, model: str, settings: Settings, latest: Any) -> None:  # type: ignore[misc]
        start_logging()
        self._latest, self._server = latest, ExitStack()
        self._policy = await asyncio.to_thread(Policy, model, settings)
        await self._catch_up()
        self._url = self._server.enter_context(serving(self._policy, settings))
        self._following = asyncio.create_task(self._follow())
        context = serve.get_replica_context()
        self._name = context.replica_id.unique_id
        self._all = serve.get_deployment_handle(context.deployment, context.app_name)

    def __serve_build_asgi_app__(self) -> Starlette:
        pages = [
            Route("/metrics", self._all_metrics),
            *(Route(p, self._page) for p in ("/healthz", "/readyz")),
        ]
        return Starlette(routes=[*pages, WebSocketRoute("/{path:path}", self._relay)])

    def __del__(self) -> None:
        self._server.close()

    async def check_health(self) -> None:
        """Ray replaces a replica for which this keeps raising."""
        if self._following.done():
            self._following.result()
        status, text = await fetch(self._url, "/readyz")
        if self._policy.lost or status != HTTPStatus.OK:
            raise RuntimeError(self._policy.lost or text)

    async def update(self, source: list[Any], version: int) -> str | None:
        """Why it was refused, if so."""
        try:
            await asyncio.to_thread(self._policy.update_weights, await source[0], version)
        except LoadError as error:
            return str(error)
        return None

    async def metrics(self) -> tuple[str, str]:
        return self._name, (await fetch(self._url, "/metrics"))[1]

    async def _follow(self) -> None:
        """An update does not reach a replica that is still starting."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self._catch_up()

    async def _catch_up(self) -> None:
        source, version = await self._latest.get.remote() if self._latest else ([], 0)
        if version > self._policy.weights_version:
            fault = await self.update(source, version)
            if version > self._policy.weights_version:
                raise LoadError(f"the fleet's weights of version {version} were refused here: {fault}")

    async def _relay(self, client: WebSocket) -> None:
        await relay(client, self._url)

    async def _page(self, request: Request) -> Response:
        status, text = await fetch(self._url, request.url.path)
        return Response(text, status, media_type="text/plain")

    async def _all_metrics(self, _: Request) -> Response:
        pages = await self._all.broadcast("metrics").results_async(return_exceptions=True)
        return await asyncio.to_thread(merge_metrics, dict(p for p in pages if isinstance(p, tuple)))


def deployment(settings: Settings, gpus: int) -> Any:
    return serve.deployment(
        serve.ingress()(Replica),
        num_replicas=settings.replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        max_ongoing_requests=settings.max_connections + SPARE_REQUESTS,
        health_check_period_s=CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,  # A robot's connection does not end by being waited for.
        logging_config={"enable_access_log": False},
    )
