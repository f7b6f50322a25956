"""The health pages, the metrics and the key."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import generate_latest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from qi_server import metrics
from qi_server.metrics import WINDOW, RecentLatency
from qi_server.sensors import POWER, Sensors
from tests.server.live import get, load, observe, scrape, serve, stock_client


def promtool(page):
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)
    return checked.returncode, checked.stdout + checked.stderr


def test_metrics_describe_what_happened():
    with serve() as url, stock_client(url) as client:
        assert promtool(get(url, "/metrics")[1]) == (0, "")
        replies = [client.infer(observe(seed)) for seed in range(3)]
        with pytest.raises(RuntimeError):
            client.infer({})
        assert promtool(get(url, "/metrics")[1]) == (0, "")
        page, samples = get(url, "/metrics")[1], scrape(url)

    stages = ["decode", "queue", "preprocess", "gpu", "postprocess", "total"]
    assert [samples["qi_latency_seconds_count", stage] for stage in stages] == [3] * 6
    *parts, total = (samples["qi_latency_seconds_sum", stage] for stage in stages)
    assert min(parts) > 0
    assert sum(parts) < total
    assert parts[3] == pytest.approx(sum(reply["policy_timing"]["infer_ms"] for reply in replies) / 1e3)
    p50, p99, p999 = (samples["qi_recent_latency_seconds", q] for q in ("0.5", "0.99", "0.999"))
    assert 0 < p50 <= p99 <= p999 < total
    assert 0 < samples["qi_jitter_seconds",] < p999
    assert samples["qi_requests_total",] == 4
    errors = {key[1]: value for key, value in samples.items() if key[0] == "qi_errors_total" and value}
    assert errors == {"missing_input": 1}
    assert samples["qi_clients",] == 1
    assert 0 < samples["qi_anonymous_memory_bytes",] < samples["process_resident_memory_bytes",]
    assert samples["qi_gpu_memory_bytes",] == 0
    info = next(line for line in page.splitlines() if line.startswith("qi_model_info"))
    assert all(label in info for label in ('family="pi05"', 'precision="fp32"', 'random_weights="true"'))


def test_recent_latency_forgets_what_left_the_window():
    recent = RecentLatency()
    for seconds in [*[100.0] * 50, *np.linspace(0, 1, WINDOW)]:
        recent.observe(seconds)
    values = [sample.value for family in recent.collect() for sample in family.samples]
    assert values == pytest.approx([0.5, 0.99, 0.999, 12**-0.5], abs=1 / WINDOW)


@pytest.mark.parametrize(("is_calm", "rests_each"), [(True, 1), (False, metrics.MAX_RESTS)])
def test_a_page_rests_between_samples_and_loses_none(monkeypatch, is_calm, rests_each):
    page, rests = metrics.Metrics(load().metadata, lambda: 0, lambda: is_calm), []
    monkeypatch.setattr(metrics, "WORK_SECONDS", -1)
    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter=lambda: 0, sleep=rests.append))
    paced, plain = (
        [line.split()[0] for line in text.splitlines() if line[0] != "#" and "_created" not in line]
        for text in (page.render(), generate_latest(page.registry).decode())
    )
    assert paced == plain
    assert 2 * len(paced) > len(rests) / rests_each >= len(paced) > 100


def test_a_stuck_sensor_holds_up_no_request(monkeypatch):
    reading, answered = threading.Event(), threading.Event()

    def stuck():
        reading.set()
        return answered.wait(60)

    monkeypatch.setattr(metrics, "open_sensors", lambda on_gpu: Sensors(lambda: [(POWER, "rail", stuck)]))
    with serve() as url, stock_client(url) as client, ThreadPoolExecutor() as prometheus:
        scraped = prometheus.submit(scrape, url)
        assert reading.wait(60)
        assert "actions" in client.infer(observe())
        answered.set()
        assert scraped.result()["qi_power_watts", "rail"] == 1


def test_pages_answer_while_an_inference_runs(monkeypatch):
    running, finish, run = threading.Event(), threading.Event(), load().engine.run_batch

    def held(variant):
        running.set()
        assert finish.wait(60)
        return run(variant)

    monkeypatch.setattr(load().engine, "run_batch", held)
    with serve() as url, stock_client(url) as client, ThreadPoolExecutor() as robot:
        reply = robot.submit(client.infer, observe())
        assert running.wait(60)
        assert get(url, "/healthz") == get(url, "/readyz") == (200, "OK\n")
        assert scrape(url)["qi_requests_total",] == 1
        assert client._ws.ping().wait(30)
        assert not reply.done()
        finish.set()
        assert "actions" in reply.result()


def test_not_ready_while_inference_fails(monkeypatch, caplog):
    def broken(variant):
        raise RuntimeError("a private detail")

    with serve() as url, stock_client(url) as client:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="server failed") as told:
            patch.setattr(load().engine, "run_batch", broken)
            client.infer(observe())
        assert "private" not in str(told.value)
        assert "a private detail" in caplog.text
        assert [get(url, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
        assert scrape(url)["qi_errors_total", "internal"] == 1
        client.infer(observe())
        assert get(url, "/readyz")[0] == 200


def test_key_guards_the_socket_and_not_the_pages():
    with serve(api_key="s3cret") as url:
        for wrong in (None, "s3cre", "s3crets", "S3CRET", "s3crét"):
            with pytest.raises(InvalidStatus, match="401"), stock_client(url, api_key=wrong):
                pass
        with stock_client(url, api_key="s3cret") as client:
            assert "actions" in client.infer(observe())
        with connect(url, additional_headers={"Authorization": "Bearer s3cret"}, proxy=None) as socket:
            assert b"inputs" in socket.recv()
        assert get(url, "/healthz")[0] == 200
        assert scrape(url)["qi_errors_total", "unauthorized"] == 5
        assert "s3cret" not in get(url, "/metrics")[1]
