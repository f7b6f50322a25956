"""What a supervisor sees of a daemon that works, fails, hangs or is told to stop."""

import gc
import logging
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import Empty

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from qi_models.errors import LoadError, Undecodable
from qi_server import Policy, realtime, service
from qi_server.logs import JournalFormatter
from qi_server.settings import ServerSettings
from tests.server.live import (
    Gate,
    get,
    load,
    observe,
    poll_as_a_gpu,
    raw_stream,
    scrape,
    serve,
    stock_client,
    until,
)
from tests.server.notifications import notify_socket
from tests.server.test_cli import NO_GPU, TINY

HELD_WHILE_A_FILE_EXISTS = """
import pathlib, sys, time
from qi_server import cli, engine
hold, run = pathlib.Path(sys.argv.pop(1)), engine.Engine.run_batch

def held(*arguments):
    while hold.exists():
        hold.with_suffix(".held").touch()
        time.sleep(0.01)
    return run(*arguments)

engine.Engine.run_batch = held
cli.app()
"""


class Daemon:
    def __init__(self, process, folder, notes):
        self.process, self.notes, self.log = process, notes, folder / "log"
        self.hold, self.held = folder / "hold", folder / "hold.held"

    def await_note(self, key):
        """All notes up to the first that has `key`."""
        notes = [self.notes.get(timeout=120)]
        while key not in notes[-1]:
            notes.append(self.notes.get(timeout=120))
        return notes

    def await_url(self):
        return re.search(r"ws://[\d.:]+\d", self.await_note("READY")[-1]["STATUS"])[0]


@contextmanager
def daemon(folder, **variables):
    """`qi serve`, with its standard error in a file that stands for the journal."""
    command = [sys.executable, "-c", HELD_WHILE_A_FILE_EXISTS, folder / "hold", "serve", TINY, "--port", "0"]
    with notify_socket() as (address, notes), (folder / "log").open("w") as log:
        stream = os.fstat(log.fileno())
        systemd = {"NOTIFY_SOCKET": address, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        process = psutil.Popen(command, stderr=log, env=os.environ | NO_GPU | systemd | variables)
        try:
            yield Daemon(process, folder, notes)
        finally:
            if process.poll() is None:
                process.kill()
                process.wait()


@pytest.fixture
def watchdog(monkeypatch):
    """Tells whether a server in this process still pings."""
    monkeypatch.setattr(service, "WATCH_SECONDS", 0.02)
    monkeypatch.setenv("WATCHDOG_USEC", "40000")

    def pings(patience=0.3):
        time.sleep(0.1)
        while not notes.empty():
            notes.get()
        try:
            return notes.get(timeout=patience) == {"WATCHDOG": "1"}
        except Empty:
            return False

    with notify_socket() as (address, notes):
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        yield pings


def test_from_start_to_a_stop_that_finishes_the_running_call(tmp_path):
    (tmp_path / "hold").touch()
    with daemon(tmp_path, WATCHDOG_USEC="400000") as qi:
        until(qi.held.exists, 120)
        loading = [qi.notes.get(timeout=60)]
        while "Warming up" not in loading[-1]["STATUS"]:
            loading.append(qi.notes.get(timeout=60))
        assert all(note.keys() == {"EXTEND_TIMEOUT_USEC", "STATUS"} for note in loading)
        assert qi.notes.empty()
        assert not [c for c in qi.process.net_connections() if c.status == "LISTEN"]
        qi.hold.unlink()
        url = qi.await_url()
        qi.await_note("WATCHDOG")

        qi.held.unlink()
        qi.hold.touch()
        with stock_client(url) as running, stock_client(url) as waiting, ThreadPoolExecutor() as robots:
            reply = robots.submit(running.infer, observe())
            until(qi.held.exists)
            turned_away = robots.submit(waiting.infer, observe())
            until(lambda: scrape(url)["qi_requests_total",] == 2)
            qi.process.send_signal(signal.SIGTERM)
            qi.await_note("STOPPING")
            with pytest.raises(ConnectionClosed, match="1001"):
                turned_away.result()
            qi.hold.unlink()
            np.testing.assert_array_equal(reply.result()["actions"], load().infer(observe())["actions"])
            assert qi.process.wait(60) == 0
    lines = qi.log.read_text().splitlines()
    assert re.fullmatch("<4>.*random weights.*", lines[0])
    assert all(re.match(r"<[46]>\w", line) for line in lines)


@pytest.mark.parametrize("when", ["loading", "serving"])
def test_it_stops_even_if_the_engine_hangs(tmp_path, when):
    if when == "loading":
        (tmp_path / "hold").touch()
    with daemon(tmp_path) as qi:
        if when == "serving":
            with raw_stream(qi.await_url()) as stream:
                qi.hold.touch()
                stream.observe(0)
                until(qi.held.exists)
        until(qi.held.exists, 120)
        qi.process.send_signal(signal.SIGTERM)
        assert qi.process.wait(60) == 0
    assert "left unfinished" in qi.log.read_text()


@pytest.mark.parametrize("polled", [False, True])
def test_a_hung_engine_is_alive_but_not_ready(watchdog, monkeypatch, caplog, polled):
    gate = Gate(load(), monkeypatch)
    if polled:
        poll_as_a_gpu(load(), monkeypatch)
    with serve(stall_seconds=0.2) as url, stock_client(url) as client, ThreadPoolExecutor() as robot:
        time.sleep(0.3)  # To be idle is not to hang.
        assert watchdog(patience=60)
        reply = robot.submit(client.infer, observe())
        until(lambda: "Not ready: An inference has hung" in caplog.text)
        assert (get(url, "/healthz")[0], get(url, "/readyz")[0], scrape(url)["qi_ready",]) == (200, 503, 0)
        assert client._ws.ping().wait(30)
        assert not watchdog()
        gate.open()
        assert "actions" in reply.result()
        assert get(url, "/readyz")[0] == 200
        assert watchdog(patience=60)


def fail(variant):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("broken", [fail, lambda variant: np.full((10, 32), np.nan)], ids=["error", "NaN"])
def test_an_engine_that_fails_every_call_stops_the_pings_until_it_recovers(
    watchdog, monkeypatch, caplog, broken
):
    with serve() as url, stock_client(url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(load().engine, "run_batch", broken)
            with pytest.raises(RuntimeError):
                client.infer(observe())
            until(lambda: get(url, "/readyz")[0] == 503)
            assert not watchdog()
        until(lambda: get(url, "/readyz")[0] == 200)
        assert watchdog(patience=60)
    assert caplog.text.count("Inference failed") == 1


def test_one_clients_wild_numbers_do_not_get_the_server_restarted(watchdog):
    wild = observe() | {"noise": np.full((10, 32), 3e38), "seed": None}
    with serve() as url, stock_client(url) as client:
        for _ in range(3):
            with pytest.raises(RuntimeError, match="the model gave NaN"):
                client.infer(wild)
            assert watchdog(patience=60)
            assert get(url, "/readyz")[0] == 200


def test_tokens_that_are_no_chunk_do_not_count_against_the_engine(watchdog, monkeypatch):
    def undecodable(*_):
        raise Undecodable("they end too soon")

    monkeypatch.setattr(type(load().model.processor), "decode", undecodable)
    policy = Policy.load(TINY, device="cpu", steps=1)
    with serve(policy) as url, stock_client(url) as client:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="server failed"):
            patch.setattr(policy.engine, "run_batch", fail)
            client.infer(observe())
        until(lambda: get(url, "/readyz")[0] == 200)
        with pytest.raises(RuntimeError, match="they end too soon"):
            client.infer(observe())
        assert watchdog(patience=60)


def test_garbage_is_collected_but_only_while_the_network_runs_or_nothing_does(monkeypatch):
    monkeypatch.setattr(service, "WATCH_SECONDS", 600)
    collections, gate = [], Gate(load(), monkeypatch)

    def note(phase, _):
        collections.append(threading.current_thread().name)

    with serve() as url, raw_stream(url) as stream:
        gc.callbacks.append(note)
        try:
            for _ in range(10**4):
                cycle = []
                cycle.append(cycle)
            assert not collections
            stream.observe(0)
            until(lambda: collections)
        finally:
            gc.callbacks.remove(note)
            gate.open()
        assert stream.receive()["type"] == "chunk"
    assert set(collections) == {"qi-loop"}
    assert gc.isenabled()


def test_threads_started_later_keep_to_the_given_cpus():
    def later_threads(cpus):
        realtime.reserve_cpus(ServerSettings(cpus=cpus))
        with ThreadPoolExecutor() as later:
            return later.submit(os.sched_getaffinity, 0).result()

    cpu = max(os.sched_getaffinity(0))
    with ThreadPoolExecutor(1) as main:
        with pytest.raises(LoadError, match="not 100000"):
            main.submit(later_threads, [100000]).result()
        assert main.submit(later_threads, [cpu]).result() == {cpu}
        with pytest.raises(LoadError, match="needs two CPUs"):
            main.submit(realtime.reserve_cpus, ServerSettings(realtime_priority=1)).result()


def test_priority_is_asked_for_on_the_serving_thread_and_a_refusal_is_explained(monkeypatch):
    asked = []

    def grant(pid, policy, parameter):
        asked.append((threading.current_thread().name, pid, policy, parameter.sched_priority))

    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setscheduler", grant)
    with serve(realtime_priority=20):
        assert asked == [("qi-loop", 0, os.SCHED_FIFO, 20)]
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    with pytest.raises(LoadError, match=r"not permitted; .*LimitRTPRIO"), serve(realtime_priority=20):
        pass


def test_every_line_of_a_record_gets_its_priority_in_the_journal():
    record = logging.makeLogRecord({"levelname": "ERROR", "msg": "first\n<0>second"})
    assert JournalFormatter().format(record) == "<3>first\n<3><0>second"
