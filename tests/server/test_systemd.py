import asyncio
import os

import pytest

from qi_server import systemd
from tests.server.notifications import notify_socket


def sent(monkeypatch, work, path=None):
    with notify_socket(path) as (address, messages):
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        work()
    return [messages.get() for _ in range(messages.qsize())]


@pytest.mark.parametrize("abstract", [True, False])
def test_a_life_is_reported(monkeypatch, tmp_path, abstract):
    def live():
        systemd.loading("Loading x\nREADY=1", 3, 8)
        systemd.ready("Serving")
        systemd.stopping()

    assert sent(monkeypatch, live, None if abstract else tmp_path / "notify") == [
        {"EXTEND_TIMEOUT_USEC": "600000000", "STATUS": "Loading x READY=1 (3/8)"},
        {"READY": "1", "STATUS": "Serving"},
        {"STOPPING": "1", "STATUS": "Stopping"},
    ]


def test_a_missing_socket_is_only_a_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    systemd.ready("Serving")
    assert not caplog.text
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    systemd.ready("Serving")
    assert "Cannot notify systemd" in caplog.text


@pytest.mark.parametrize(
    ("timeout", "pid", "pings"),
    [("4000", "", 3), ("4000", "own", 3), ("4000", "0", 0), ("", "", 0)],
)
def test_the_watchdog_is_fed_only_while_healthy(monkeypatch, timeout, pid, pings):
    monkeypatch.setenv("WATCHDOG_USEC", timeout)
    monkeypatch.setenv("WATCHDOG_PID", pid.replace("own", str(os.getpid())))
    health = [True, True, False, False, True, False]

    async def feed():
        feeder = asyncio.create_task(systemd.feed_watchdog(lambda: health.pop(0) if health else False))
        while health and not feeder.done():
            await asyncio.sleep(0.001)
        feeder.cancel()

    assert sent(monkeypatch, lambda: asyncio.run(feed())) == [{"WATCHDOG": "1"}] * pings
