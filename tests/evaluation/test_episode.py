import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qi_models.errors import LoadError
from qi_server.evaluation.episode import Outcome, Rules, play
from qi_server.evaluation.score import score, wilson_interval
from qi_server.evaluation.suite import Task

HORIZON, TASK = 12, Task("count", "count the steps")


class Clock:
    """A scene that shows the time, and a policy whose actions say when they were planned, and for when."""

    def __init__(self, done_at=None):
        self.done_at, self.asked = done_at, []

    def reset(self, episode):
        self.played = []

    def observe(self):
        return {"camera": np.full((8, 8, 3), 9, np.uint8), "state": np.array([len(self.played)])}

    def step(self, action):
        self.played.append(action)
        return len(self.played) == self.done_at

    def infer(self, observation):
        self.asked.append(observation)
        now = observation["state"][0]
        return {"actions": np.array([(now, now + row) for row in range(HORIZON)])}


@given(st.data(), st.integers(1, HORIZON), st.booleans())
def test_each_action_is_played_at_its_own_step_and_no_sooner_than_the_delay(data, replan, chunking):
    delay, clock = data.draw(st.integers(0, min(replan, HORIZON - replan))), Clock()
    outcome = play(clock, clock.infer, TASK, 3, Rules(40, 7, replan, delay, chunking))
    assert outcome == Outcome("count", 3, False, 40)
    assert [action.tolist() for action in clock.played] == [
        [max(0, step - delay) // replan * replan, step] for step in range(40)
    ]
    for observation in clock.asked[1:]:
        now = observation["state"][0]
        assert observation["previous_actions"][:, 1].tolist() == list(range(now, now + HORIZON - replan))
        assert observation["last_action"][1] == now - 1
        if delay and chunking:
            assert observation["inference_delay"] == delay
            assert observation["committed_actions"][0].tolist() == [now - replan, now]
        else:
            assert "committed_actions" not in observation


def test_an_episode_ends_at_success_without_another_call():
    clock = Clock(done_at=10)
    assert play(clock, clock.infer, TASK, 0, Rules(40)) == Outcome("count", 0, True, 10)
    assert len(clock.asked) == 2


def test_a_blackout_leaves_the_state():
    clock = Clock()
    play(clock, clock.infer, TASK, 0, Rules(6, blackout=True))
    assert [(seen["camera"].max(), seen["state"][0]) for seen in clock.asked] == [(0, 0), (0, 5)]


def test_noise_is_new_for_each_call_episode_and_seed_and_the_same_for_a_rerun():
    clock = Clock()
    for episode, seed in ((0, 7), (1, 7), (0, 8), (0, 7)):
        play(clock, clock.infer, TASK, episode, Rules(10, seed))
    seeds = [observation["seed"] for observation in clock.asked]
    assert len(set(seeds)) == 6 and seeds[:2] == seeds[-2:]


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        (Rules(9, replan=13), "a chunk has 12"),
        (Rules(9, replan=8, delay=5), "need 13 actions"),
        (Rules(9, replan=2, delay=3), "--replan of at least"),
        (Rules(9, delay=1), "--no-chunking"),
    ],
)
def test_rules_that_the_model_cannot_follow_are_refused(rules, said):
    with pytest.raises(LoadError, match=said):
        rules.check({"horizon": HORIZON, "chunking": "none"})


def test_the_interval_is_wilsons():
    # From scipy.stats.binomtest(k, n).proportion_ci(method="wilson").
    assert wilson_interval(81, 263) == (0.2553, 0.3662)
    assert wilson_interval(0, 20) == (0, 0.1611)
    assert wilson_interval(150, 150) == (0.975, 1)


def test_only_successes_count_toward_the_steps():
    result = score([Outcome("a", 0, True, 10), Outcome("a", 1, False, 99), Outcome("b", 0, True, 20)])
    assert (result["success_rate"], result["episodes"], result["steps_to_success"]) == (2 / 3, 3, 15)
