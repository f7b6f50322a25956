"""Each run, as typed, against a live server."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

from loadtest.faults import Faults, attempt
from loadtest.target import Target, wait_until
from qi_server.service import Service
from tests.server.live import load, scrape, serve


@contextmanager
def started(out, run, *arguments):
    command = [sys.executable, "-m", "loadtest", run, "--out", out, "--frame", "48", "64", *arguments]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(process, out):
    printed = process.communicate()[0]
    result = json.loads((out / "result.json").read_text())
    assert process.returncode == (0 if result["passed"] else 1)
    return result, printed


def run(out, *arguments):
    with started(out, *arguments) as process:
        return finish(process, out)


def test_overload_keeps_its_rate_and_agrees_with_the_server(tmp_path):
    with serve(load(max_batch=4)) as url:
        options = ["--robots", "3", "--rate", "500", "--seconds", "0.4", "--deadline-ms", "60000"]
        result, printed = run(tmp_path, "load", url, *options, "--phase-seed", "0")
        counted = scrape(url)
    assert result["sent"] == counted["qi_requests_total",] == 600
    assert result["missed"] == result["outcomes"]["dropped"] == counted["qi_dropped_total", "superseded"] > 0
    assert result["outcomes"]["chunk"] == counted["qi_latency_seconds_count", "total"]
    assert (result["passed"], result["errors"]) == (False, [])
    assert sum(result["chunks_by_robot"]) == result["outcomes"]["chunk"] == counted["qi_batch_size_sum",]
    assert min(result["chunks_by_robot"]) > 0
    assert result["batches"]["mean_size"] > 1
    assert "overlapped" in printed
    with Image.open(tmp_path / "latency.png") as picture:
        assert picture.format == "PNG"


def test_soak_speaks_both_protocols_with_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("QI_API_KEY", "s3cret")
    with serve(api_key="s3cret") as url:
        result, _ = run(tmp_path, "soak", url, "--requests", "40")
        assert scrape(url)["qi_guided_chunks_total",] == 38
    assert result["passed"]
    assert (result["latency_ms"]["count"], result["server_ms"]["queue"]["count"]) == (40, 20)


def test_an_interrupted_run_writes_what_it_has(tmp_path):
    with serve() as url, started(tmp_path, "soak", url, "--requests", "100000") as process:
        assert wait_until(lambda: scrape(url)["qi_requests_total",] > 5, 120)
        process.send_signal(signal.SIGTERM)
        result, _ = finish(process, tmp_path)
    assert 5 < result["outcomes"]["chunk"] == result["sent"] < 100000
    assert "ended early" in result["errors"][0]


def test_a_server_that_cannot_start_is_a_result_too(tmp_path):
    result, _ = run(tmp_path, "load", "random:pi05-tiny", "--", "--steps", "0")
    assert not result["passed"]
    assert "exited with status 1" in result["errors"][0]


def test_the_server_survives_every_fault(tmp_path):
    options = ["--clients", "30", "--rate", "1", "--", "--steps", "1", "--device", "cpu"]
    result, _ = run(tmp_path, "faults", "random:pi05-tiny", *options)
    faults = {fault["name"]: fault for fault in result["faults"]}
    assert [fault["failure"] for fault in faults.values()] == [None] * 5
    assert faults["slow reader"]["figures"]["slow_reader"] == 1
    assert faults["garbage"]["figures"]["malformed"] > 100
    assert not result["errors"]
    assert result["outcomes"]["chunk"] > 0


@pytest.mark.parametrize("harm", ["leak", "drift"])
def test_a_fault_that_does_harm_is_reported(monkeypatch, harm):
    monkeypatch.setattr("loadtest.faults.wait_until", lambda condition: wait_until(condition, 1))
    count, decode = Service.count, type(load().model.processor).decode

    def leak(service, *given):
        service._clients += 1
        count(service, *given)

    with serve() as url:
        faults = Faults(Target(url), clients=3, frame=(48, 64)).of_clients()
        if harm == "leak":
            monkeypatch.setattr(Service, "count", leak)
        else:
            monkeypatch.setattr(type(load().model.processor), "decode", lambda *given: decode(*given) + 1)
        failure = attempt("vanishing", faults["vanishing clients"])["failure"]
    assert {"leak": "qi_clients went from", "drift": "other actions"}[harm] in failure
