"""The scheduler's rules, on a made-up clock."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.simulated import Sent, Simulation, periodic

SECONDS = {size: 0.006 + 0.003 * size for size in (1, 2, 4, 8, 16)}
KINDS = ["good"] * 6 + ["jpeg", "long", "other", "large", "new", "bad", "nan", "reset"]


def simulation(max_batch, slowdown=1):
    return Simulation({size: took for size, took in SECONDS.items() if size <= max_batch}, slowdown)


def robots_by_batch(max_batch, *script):
    """Robot 0 has the engine first, until 9 ms."""
    server = simulation(max_batch)
    server.play([Sent(0, 0), *script])
    return [[sent.robot for sent in batch.calls] for batch in server.batches[1:]]


@st.composite
def scripts(draw):
    gaps, withins = (
        st.sampled_from([0, 0, 1e-4, 0.002, 0.01]),
        st.sampled_from([math.inf, 1, 0.04, 0.02, 1e-3]),
    )
    rows = draw(st.lists(st.tuples(st.integers(0, 7), gaps, st.sampled_from(KINDS), withins), min_size=12))
    times = np.cumsum([gap for _, gap, _, _ in rows])
    return [Sent(robot, at, kind, within) for (robot, _, kind, within), at in zip(rows, times, strict=True)]


@given(st.sampled_from([1, 2, 4, 8]), scripts())
def test_any_traffic_keeps_the_rules(max_batch, script):
    server = simulation(max_batch)
    server.play(script)
    assert server.free.are_all()
    for index, sent in enumerate(script):
        later = [other.kind for other in script[index + 1 :] if other.session is sent.session]
        allowed = {
            {"bad": "invalid_input", "nan": "invalid_output"}.get(sent.kind, "chunk"): True,
            "superseded": set(later) - {"reset"},
            "reset": "reset" in later,
            "deadline": sent.within < 1,
        }
        assert sent.kind == "reset" or allowed[sent.got]
    for session in {sent.session for sent in script}:
        chunks = [sent for sent in script if sent.session is session and sent.outcome and sent.got == "chunk"]
        assert all(sent.outcome.actions is sent and sent.answered <= sent.deadline for sent in chunks)
        assert np.all(np.diff([sent.answered for sent in chunks]) > 0)
    for batch in (batch for batch in server.batches if len(batch.calls) > 1):
        kinds = {sent.kind for sent in batch.calls}
        assert kinds == {"other"} or not kinds & {"other", "large"}
        assert batch.end <= min(sent.deadline for sent in batch.calls)


def test_a_lone_request_never_waits_and_waiting_ones_go_together():
    server = simulation(16)
    server.play([Sent(0, 0), *(Sent(robot, 0.001 * robot) for robot in range(1, 8))])
    assert [len(batch.calls) for batch in server.batches] == [1, 4, 2, 1]
    assert [batch.start for batch in server.batches] == [0, *(batch.end for batch in server.batches[:-1])]


@pytest.mark.parametrize(("max_batch", "order"), [(1, [[4], [3], [2], [1]]), (2, [[4, 3], [2, 1]])])
def test_the_earliest_deadline_goes_first(max_batch, order):
    withins = [math.inf, 3, 2, 1]
    script = [Sent(robot, 0.001 * robot, within=within) for robot, within in enumerate(withins, 1)]
    assert robots_by_batch(max_batch, *script) == order


@pytest.mark.parametrize(("within", "size"), [(0.018, 1), (0.022, 2), (0.03, 4), (0.05, 8)])
def test_a_batch_grows_only_while_its_most_urgent_member_is_in_time(within, size):
    urgent, others = Sent(1, 0.001, within=within), [Sent(robot, robot / 1e4) for robot in range(2, 9)]
    assert robots_by_batch(8, *others, urgent)[0] == list(range(1, size + 1))
    assert urgent.got == "chunk"


@pytest.mark.parametrize("max_batch", [1, 2])
@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("kind", ["good", "jpeg", "other", "large"])
def test_urgent_floods_starve_no_robot_without_a_deadline(max_batch, resets, kind):
    flood = periodic(4, 500, 0.3, within=0.06)
    if resets:
        flood = [each for sent in flood[::7] for each in (Sent(sent.robot, sent.at, "reset"), sent)]
    patient = periodic(1, 400, 0.3, math.inf, kind=kind)
    for sent in patient:
        sent.robot = 4
    simulation(max_batch).play(flood + patient)
    answered = [sent.answered for sent in patient if sent.got == "chunk"]
    assert np.diff([0, *answered]).max() < 0.1


@pytest.mark.parametrize("slowdown", [0.5, 1, 2])
def test_overload_is_refused_early_and_shared_even_if_the_warm_up_misled(slowdown):
    server = simulation(16, slowdown)
    script = server.play(periodic(48, 10 / slowdown, 3 * slowdown, within=0.1 * slowdown))
    settled = [sent for sent in script if sent.at > 1.5 * slowdown]
    ran = {sent for batch in server.batches for sent in batch.calls}
    dropped = [sent for sent in settled if sent.got != "chunk"]
    assert dropped and not ran & set(dropped)
    assert all(sent.answered < sent.deadline for sent in dropped)
    assert len(dropped) < server.metrics.overloads.inc.call_count <= len(script) - len(ran)
    chunks = Counter(sent.robot for sent in settled if sent.got == "chunk")
    assert len(chunks) == 48 and min(chunks.values()) > max(chunks.values()) / 2
    assert chunks.total() / 1.5 > 4 / SECONDS[4]


@pytest.mark.parametrize(
    ("fixed", "each", "hz"), [(6, 3, 10), (6, 3, 30), (3, 1, 20), (5, 14, 5), (50, 15, 2)]
)
def test_as_many_robots_as_the_docs_calculate_are_all_in_time(pytestconfig, fixed, each, hz):
    page, names = (pytestconfig.rootpath / "docs/fleet.md").read_text(), {}
    exec(re.search(r"def robots.*?(?=```)", page, re.DOTALL)[0], names)
    ms = {size: fixed + each * size for size in (1, 2, 4, 8, 16, 32)}
    robots = names["robots"](ms, hz)
    for count, in_time in ((robots, True), (2 * robots, False)):
        server = Simulation({size: took / 1e3 for size, took in ms.items()})
        script = server.play(periodic(count, hz, 10 / hz, within=1 / hz))
        assert all(sent.got == "chunk" for sent in script) == in_time


def test_an_estimate_that_is_too_long_does_not_refuse_a_lone_robot():
    script = simulation(1, slowdown=0.1).play(periodic(1, 10, 1, within=0.002))
    assert {sent.got for sent in script} == {"chunk"}
