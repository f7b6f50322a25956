"""The scrape config, the alerts and the dashboard, on Prometheus itself."""

import asyncio
import json
import re
import subprocess
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import pytest

from qi_server import metrics
from qi_server.client import open_stream
from qi_server.sensors import Sensors, jetson_sensors
from tests.server.live import get, observe, serve
from tests.server.test_sensors import ORIN, write_tree

HERE = Path(__file__).parent
DEPLOY = HERE.parents[1] / "deploy"


@pytest.mark.parametrize(
    "arguments",
    [("check", "config", DEPLOY / "prometheus.yml"), ("test", "rules", HERE / "alerts.test.yml")],
    ids=["config", "alerts"],
)
def test_promtool_accepts(arguments):
    checked = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_every_alert_is_seen_to_fire():
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"alertname: (\w+)", (HERE / "alerts.test.yml").read_text()))


@pytest.fixture
def server(tmp_path, monkeypatch):
    write_tree(tmp_path / "sys", ORIN)
    board = Sensors(partial(jetson_sensors, tmp_path / "sys"))
    monkeypatch.setattr(metrics, "open_sensors", lambda on_gpu: board)
    with serve() as url:
        yield url


@pytest.fixture
def prometheus(server, tmp_path):
    config = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:8000", server.removeprefix("ws://"))
    config = config.replace("scrape_interval: 5s", "scrape_interval: 1s")
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", str(DEPLOY / "alerts.yml")))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(
        [*command, "--web.listen-address=127.0.0.1:0"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            log = ""
            while "ready to receive web requests" not in log:
                log += process.stderr.readline()
                assert process.poll() is None, log
            yield re.search(r'"Listening on".* address=(\S+)', log)[1]
        finally:
            process.kill()


def test_every_query_finds_a_live_servers_data(server, prometheus):
    async def stream_one():
        async with open_stream(server) as stream:
            await stream.observe(0, observe(), age_ms=5)
            assert (await stream.receive())["type"] == "chunk"

    def has_data(query):
        query = query.replace("$instance", ".+").replace("$__rate_interval", "1m")
        status, answer = get(prometheus, f"/api/v1/query?{urlencode({'query': query})}")
        assert status == 200, answer
        return any(series["value"][1] != "NaN" for series in json.loads(answer)["data"]["result"])

    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    empty = [target["expr"] for panel in panels for target in panel["targets"]]
    # The alerts' own tests feed made-up series, so a misspelt name or label would pass them.
    empty += re.findall(r"\b(?:up|qi_\w+|process_\w+)\b(?:\{.*?\})?", (DEPLOY / "alerts.yml").read_text())
    empty += ['ALERTS{alertname="QiRandomWeights", alertstate="firing"}']
    deadline = time.monotonic() + 90
    while empty and time.monotonic() < deadline:
        asyncio.run(stream_one())
        time.sleep(0.5)
        empty = [query for query in empty if not has_data(query)]
    assert empty == []
