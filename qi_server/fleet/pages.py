"""The replicas' HTTP pages."""

from collections.abc import Iterable, Mapping

from aiohttp import ClientTimeout, request
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.responses import Response

TIMEOUT = ClientTimeout(total=5)


async def fetch(url: str, path: str) -> tuple[int, str]:
    async with request("GET", url.replace("ws", "http", 1) + path, timeout=TIMEOUT) as response:
        return response.status, await response.text()


class _Merged(Collector):
    def __init__(self, pages: Mapping[str, str]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                into.samples += [s._replace(labels={"replica": replica} | s.labels) for s in family.samples]
        return merged.values()


def merge_metrics(pages: Mapping[str, str]) -> Response:
    """One page, on which each sample has its replica's name as a label."""
    return Response(generate_latest(_Merged(pages)), headers={"Content-Type": CONTENT_TYPE_LATEST})
