"""The C++ client's planner against the Python one, and its decoder against damaged messages."""

import random
from collections import Counter

import numpy as np
import pytest

from qi_server import wire
from qi_server.client.planner import Pacing, Planner
from tests.bridges.cpp_driver import driver

TIMING = dict.fromkeys(("queue_ms", "preprocess_ms", "infer_ms", "postprocess_ms"), 1.0)
METADATA = {
    "inputs": {"camera": {"shape": [8, 8, 3], "optional": True}, "state": {"shape": [2], "optional": False}},
    "family": "pi05",
    "random_weights": True,
    "horizon": 3,
    "action_dim": 2,
    "max_delay": 2,
    "max_message_bytes": 1000,
    "action_step": [0.5, np.inf],
    "action_names": ["a", "b"],
}
CHUNK = {"type": "chunk", "id": 1, "actions": np.ones((3, 2)), "timing": TIMING, "policy_timing": TIMING}


@pytest.fixture(scope="module")
def cpp():
    with driver("address") as cpp:
        yield cpp


def flat(array):
    return [] if array is None else array.ravel().tolist()


def run_both_planners(cpp, seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    horizon = draw.choice([1, 4, 10, 30])
    metadata = METADATA | {"horizon": horizon, "max_delay": draw.randrange(horizon)}
    pacing = Pacing(50, draw.random() < 0.8, draw.choice([None, 2, 40]), 3, draw.choice([0.3, 2]), 0.25)
    cpp.read_metadata(wire.pack(metadata))
    cpp.pacing(50, pacing.chunking, pacing.replan_ticks or 0, 3, pacing.max_age_s, 0.25)
    cpp.planner()
    planner, now, answers = Planner(metadata, pacing), 0.0, []
    for id in range(300):
        now += draw.choices([0.02, 0.3, 3], [100, 2, 1])[0]
        if draw.random() < 0.01:
            planner.reset(), cpp.reset_planner()
        if draw.random() < 0.01:
            planner.lose_connection(), cpp.lose_connection()
        while answers and answers[0][1] <= now:
            answer, arrived = answers.pop(0)
            assert cpp.hear(wire.pack(answer), arrived, now) == planner.hear(answer, arrived, now)
        wants = planner.wants_observation(now)
        assert cpp.wants_observation(now) == wants
        if wants:
            (last, committed, *counts), motion = cpp.ask(id, now), planner.motion()
            assert (last, committed) == (flat(motion["last_action"]), flat(motion.get("committed_actions")))
            assert not committed or counts == [motion["inference_delay"], motion["execution_horizon"]]
            planner.ask(id, now, now)
            kind = draw.choices(["chunk", "dropped", "error"], [20, 1, 1])[0]
            answer = {"type": kind, "id": id, "actions": numbers.normal(size=(horizon, 2)), "message": ""}
            answers.append((CHUNK | answer, now + draw.expovariate(draw.choice([30, 30, 5]))))
        action, report = flat(planner.play(now)), planner.report()
        counts = [getattr(report, name) for name in ("chunks", "actions", "stalls", "expired", "limited")]
        assert cpp.play(now) == [action, planner.is_too_slow, [report.delay_ticks or 0, *counts]]
    return counts


def test_the_planner_decides_as_the_python_one(cpp):
    assert np.sum([run_both_planners(cpp, seed) for seed in range(30)], 0).min() > 50


@pytest.mark.parametrize(
    "change",
    [
        {"actions": np.ones((2, 3))},
        {"actions": np.ones((3, 2), np.int64)},
        {"actions": np.ones((3, 2), ">f8")},
        {"actions": np.full((3, 2), np.nan)},
        {"actions": {b"dtype": "<f8", b"shape": [3, 2], b"data": bytes(47)}},
        {"id": -1},
        {"id": None},
        {"type": "other"},
        {"more": [0] * 5000},
    ],
)
def test_a_chunk_that_differs_from_the_metadata_is_never_played(cpp, change):
    cpp.read_metadata(wire.pack(METADATA))
    assert cpp.read_answer(wire.pack(CHUNK))[2] == [1] * 6
    with pytest.raises(ConnectionError, match="the server's message"):
        cpp.read_answer(wire.pack(CHUNK | change))


def damaged(message, draw):
    data = bytearray(wire.pack(message))
    for _ in range(draw.choice([1, 1, 2, 5])):
        start, marker = draw.randrange(len(data)), bytes([draw.randrange(0xC0, 0xE0)])
        data[start : start + draw.choice([0, 1, 1, 1, 8])] = draw.choice(
            [draw.randbytes(1), marker, marker + b"\xff" * 4, b"\x91" * 100, b""]
        )
    return bytes(data)


@pytest.mark.parametrize(
    "reader, message",
    [
        ("read_metadata", METADATA),
        ("read_reply", CHUNK),
        ("read_answer", CHUNK),
        ("read_answer", {"type": "error", "id": None, "cause": "malformed", "message": "no"}),
        ("read_answer", {"type": "frames", "id": 1, "frames": [b"\xff\xd8"] * 3}),
    ],
)
def test_damaged_messages_are_read_or_refused(cpp, reader, message):
    draw, outcomes = random.Random(0), Counter()
    cpp.read_metadata(wire.pack(METADATA))
    for _ in range(2000):
        try:
            getattr(cpp, reader)(damaged(message, draw))
            outcomes["read"] += 1
        except ConnectionError:
            outcomes["refused"] += 1
    assert outcomes["read"] and outcomes["refused"]
