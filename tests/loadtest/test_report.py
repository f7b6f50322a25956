import json

import numpy as np
import pytest

from loadtest.recording import Recording
from loadtest.report import roofline, summarize
from loadtest.robots import ROW, Outcome, Plan


def steady(requests=1000):
    """50 Hz, with each answer after 10 ms."""
    log = np.zeros(requests, ROW)
    log["due"] = log["sent"] = np.arange(requests) / 50
    log["answered"], log["outcome"] = log["sent"] + 0.01, Outcome.CHUNK
    return Recording(Plan(requests, 1, 50, deadline_ms=20), {"horizon": 10}, log)


def scrape(at, resident_mb=100):
    counters = {"qi_requests_total": 50 * at, "process_cpu_seconds_total": at / 10}
    return counters | {"began": at, "ended": at + 0.03, "process_resident_memory_bytes": resident_mb * 1e6}


def test_a_miss_is_a_late_answer_a_late_send_or_no_chunk():
    recording = steady()
    assert summarize(recording, 50)["passed"]
    log = recording.log
    log["answered"][100] += 0.011
    log["due"][200] -= 0.011
    log["outcome"][300:303] = Outcome.DROPPED, Outcome.ERROR, Outcome.UNANSWERED
    result = summarize(recording, 50)
    assert (result["passed"], result["missed"]) == (False, 5)
    assert result["outcomes"] == {"chunk": 997, "dropped": 1, "error": 1, "unanswered": 1}
    assert [result["latency_ms"][name] for name in ("p50", "max")] == pytest.approx([10, 21])
    assert result["slowest"][0]["at_s"] == pytest.approx(2)


def test_scrapes_give_memory_growth_after_warm_up_and_cpu_time():
    recording = steady()
    recording.scrapes = [scrape(0.005, 50), scrape(0.505), scrape(1.505, 107), scrape(30, 103)]
    result = summarize(recording, 50)
    assert result["memory"] == {"resident_mb": {"warm": 100, "last": 103, "growth": 7}}
    assert result["tenths"][0]["server_cpu_ms"] == pytest.approx(2)
    assert result["latency_during_scrapes_ms"]["count"] == 6


@pytest.mark.parametrize("requests", [0, 1, 11])
def test_a_short_run_is_still_valid_json(requests):
    result = json.loads(json.dumps(summarize(steady(requests), 50), allow_nan=False))
    assert result["passed"] == bool(requests)


def test_a_starved_robot_shows():
    recording = steady(9)
    recording.plan = Plan(9, 3, 50)
    recording.log["robot"] = np.arange(9) % 3
    recording.log["outcome"][[1, 2, 5, 8]] = Outcome.DROPPED
    assert summarize(recording, 50)["chunks_by_robot"] == [3, 2, 0]


def test_roofline():
    rows = [(row["played"], row["x"], row["in_turn"], row["overlapped"]) for row in roofline(100, 10, 50)]
    np.testing.assert_allclose(rows, [(1, 0.2, 1 / 6, 0.2), (5, 1, 0.5, 1), (10, 2, 2 / 3, 1)])
