"""The client's timing, tick by tick on a simulated clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qi_server.client.planner import Pacing, Planner
from scripts.plot_seams import DELAY_S, RATE_HZ, Arm, wandering_policy

TIMING = {"queue_ms": 1, "preprocess_ms": 2, "infer_ms": 3, "postprocess_ms": 4}


class Loop:
    """A robot and a server. By default an action is its chunk's number and its row."""

    def __init__(self, horizon, delays, rate_hz=30, metadata=None, **pacing):
        """`delays` are in ticks, one for each call. The last repeats."""
        metadata = {"horizon": horizon, "max_delay": horizon - 1} | (metadata or {})
        self.planner, self._rate = Planner(metadata, Pacing(rate_hz, **pacing)), rate_hz
        self.infer = lambda motion: np.array([[len(self.asked) - 1.0, row] for row in range(horizon)])
        self.tick, self.asked, self._delays, self._answers = 0, [], delays, []

    def step(self):
        now = self.tick / self._rate
        for arrival, answer in self._answers:
            if self.tick - 1 < arrival <= self.tick:
                self.planner.hear(answer, arrival / self._rate, now)
        if self.planner.wants_observation(now):
            id, motion = len(self.asked), self.planner.motion()
            self.asked.append((self.tick, motion))
            self.planner.ask(id, now, now)
            answer = {"type": "chunk", "id": id, "actions": self.infer(motion), "timing": TIMING}
            self._answers.append((self.tick + self._delays[min(id, len(self._delays) - 1)] - 0.5, answer))
        self.tick += 1
        return self.planner.play(now)

    def run(self, ticks):
        return [None if (action := self.step()) is None else tuple(action) for _ in range(ticks)]


@pytest.mark.parametrize("horizon", [12, 16, 50])
def test_it_asks_early_enough_never_to_stall(horizon):
    """30 Hz and 200 ms: asking on an empty queue would stall six ticks a chunk."""
    loop = Loop(horizon, [6])
    assert None not in loop.run(300)[6:]
    report = loop.planner.report()
    assert (report.stalls, report.expired, report.actions, report.delay_ticks) == (0, 0, 294, 6)


def test_it_sends_what_it_will_play_and_joins_where_that_ends():
    loop = Loop(50, [6])
    played = loop.run(200)
    for id, (tick, motion) in list(enumerate(loop.asked))[2:-1]:
        assert motion["inference_delay"] == 6
        assert [tuple(row) for row in motion["committed_actions"][:6]] == played[tick : tick + 6]
        assert (tuple(motion["last_action"]), played[tick + 6]) == (played[tick - 1], (id, 6))
    assert len(loop.asked) == 9


def test_a_slow_first_call_starts_at_action_0_and_is_left_out_of_the_estimate():
    loop = Loop(50, [20, 3])
    assert loop.run(22) == [None] * 20 + [(0, 0), (0, 1)]
    loop.run(100)
    assert [motion["inference_delay"] for _, motion in loop.asked[2:]] == [3] * 4


def test_after_a_stall_it_skips_what_was_played_not_what_the_clock_suggests():
    loop = Loop(20, [1, 1, 13])
    played = loop.run(30)
    assert played[20:25] == [(1, 19), None, None, None, (2, 10)]


def test_a_delay_beyond_the_horizon_is_reported_and_chunks_are_played_in_turn(caplog):
    loop = Loop(16, [24] * 4 + [2])
    played = loop.run(128)
    assert "takes 24 ticks, and real-time chunking bridges 15" in caplog.text
    assert loop.planner.is_too_slow

    def whole(chunk):
        return [(chunk, row) for row in range(16)]

    # The second was planned while the first played, and all its moments had passed when it came.
    assert played == [None] * 24 + whole(0) + [None] * 32 + whole(2) + [None] * 24 + whole(3)
    assert all("committed_actions" not in motion for _, motion in loop.asked[2:])
    assert loop.planner.report().expired == 1
    loop.run(10)
    assert not loop.planner.is_too_slow


def test_it_never_claims_more_delay_than_a_model_was_trained_for():
    loop = Loop(50, [3, 3, 9, 3], metadata={"max_delay": 4})
    loop.run(300)
    assert {motion.get("inference_delay") for _, motion in loop.asked} == {None, 3, 4}


def test_a_reset_drops_the_queue_and_the_running_call():
    loop = Loop(36, [6])
    loop.run(8)
    loop.planner.reset()
    assert loop.run(8) == [None] * 6 + [(2, 0), (2, 1)]
    assert loop.asked[2][1] == {"last_action": None}


def test_after_a_pause_of_the_loop_the_old_actions_are_not_played():
    loop = Loop(50, [2])
    loop.run(10)
    loop.tick += 15
    assert loop.run(3) == [None, None, (2, 0)]


def test_an_answer_that_never_comes_is_asked_for_again(caplog):
    loop = Loop(10, [40, 2], max_age_s=1)
    assert {action[0] for action in loop.run(60) if action}.isdisjoint({0})
    assert loop.asked[1][0] == 31
    assert "No chunk came within max_age_s" in caplog.text


def test_the_step_limit_holds_across_a_seam():
    loop = Loop(20, [3], metadata={"action_step": [0.25, np.inf]}, chunking=False)
    path = np.array(loop.run(60)[3:])
    assert np.abs(np.diff(path[:, 0])).max() == 0.25
    assert loop.planner.report().limited == np.count_nonzero(path[:, 0] % 1)


def test_the_report_divides_the_loops_time():
    planner = Planner({"horizon": 4, "max_delay": 3}, Pacing(10))
    assert np.isnan(planner.report().total_ms)
    planner.ask(0, observed=1, sent=1.005)
    planner.hear({"type": "chunk", "id": 0, "actions": np.zeros((4, 1)), "timing": TIMING}, 1.035, 1.1)
    assert planner.report()[:6] == pytest.approx((5, 20, 1, 9, 65, 100))


@given(
    st.integers(2, 30),
    st.lists(st.integers(1, 80), min_size=1, max_size=12),
    st.dictionaries(st.integers(0, 199), st.integers(0, 40), max_size=5),
)
def test_whatever_the_delays_no_action_is_old_skipped_or_from_another_episode(horizon, delays, events):
    """An event is a pause of the loop, or with 0 a reset."""
    loop, played, first_of_episode = Loop(horizon, delays), [], 0
    for step in range(200):
        loop.tick += events.get(step, 0)
        if events.get(step) == 0:
            loop.planner.reset()
            first_of_episode = len(loop.asked)
        if (action := loop.step()) is None:
            continue
        chunk, row, now = int(action[0]), int(action[1]), loop.tick - 1
        since = [tick for tick in played if tick >= loop.asked[chunk][0]]
        assert chunk >= first_of_episode
        assert row == len(since)
        assert now - loop.asked[chunk][0] <= 60 + row + 7.5
        assert not since or now - since[0] <= row + 7.5
        played.append(now)


@pytest.mark.parametrize("pacing", [{"rate_hz": 0}, {"rate_hz": np.nan}, {"rate_hz": 1, "max_age_s": -1}])
def test_bad_pacing(pacing):
    with pytest.raises(ValueError, match="expected a finite number above 0"):
        Pacing(**pacing)


def test_an_arm_with_100_ms_of_delay_never_stalls_and_jumps_less_with_chunking():
    policy = wandering_policy(delay_s=0)

    def largest_jump(chunking):
        loop = Loop(50, [DELAY_S * RATE_HZ + 1], RATE_HZ, chunking=chunking)
        arm = Arm(policy.metadata["inputs"])
        loop.infer = lambda motion: policy.infer(arm.observe() | motion | {"seed": loop.tick})["actions"]
        for _ in range(10 * RATE_HZ):
            arm.move(loop.step(), loop.planner.report().chunks)
        assert (loop.planner.report().stalls, len(arm.seams)) == (0, 20)
        return arm.steps()[arm.seams].max(), arm.steps().max()

    (at_a_seam, anywhere), (without, _) = largest_jump(True), largest_jump(False)
    assert at_a_seam <= anywhere < without / 2


def test_upcoming_actions_are_those_that_get_played():
    loop = Loop(12, [1, 100], metadata={"action_step": [1, 0.5]})
    loop.run(3)
    upcoming = [tuple(action) for action in loop.planner.upcoming()]
    assert upcoming[-1] == (0, 5.5)
    assert loop.run(len(upcoming) + 1) == [*upcoming, None]
