import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Camera, Signature
from qi_models.sampler import Prefix
from qi_server import Policy
from qi_server.limits import Limits
from qi_server.motion import Motion
from qi_server.robots import find_layout
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings, read_settings
from tests.server.live import load, observe, scrape, serve, stock_client

SIGNATURE = Signature((Camera(("top",), (8, 8)),), ("state",), 2, 2, (6, 2))
LOW, HIGH, STEP = np.array([-1, -np.inf]), np.array([2, 1.0]), np.array([0.5, np.inf])
ALL = {"action_min": LOW.tolist(), "action_max": HIGH.tolist(), "action_step": STEP.tolist()}
ROBOT = """
version = 1
cameras = { top = "base_0_rgb" }
state = { pose = ["lift", "grip"] }
actions = { names = ["lift", "grip"], space = "joint_position" }
joints = { lift = { low = -0.5, high = 0.5, step = 0.01 } }
openpi = { horizon = 10, delta = [], state_in_prompt = true }
"""


def limits(**settings):
    return Limits(PolicySettings(**settings), SIGNATURE, find_layout(SIGNATURE))


def numbers(*shape, bound=3):
    return npst.arrays(np.float64, shape, elements=st.floats(-bound, bound))


@given(numbers(6, 2), st.none() | numbers(2, bound=1), numbers(4, 2), st.integers(0, 4))
def test_the_result_is_within_the_limits_and_then_left_alone(actions, last, tail, delay):
    motion = Motion(Prefix(tail, delay, "linear", 10), last)
    limited, _ = limits(**ALL).apply(actions, np.zeros(2), motion)
    assert ((limited >= LOW) & (limited <= HIGH)).all()
    path = limited if last is None else np.vstack([last, limited])
    assert (np.abs(np.diff(path, axis=0)) <= STEP + 1e-12).all()
    again, counts = limits(**ALL).apply(limited, np.zeros(2), Motion(None, last))
    np.testing.assert_allclose(again, limited, atol=1e-12)
    assert not counts["range"]


def test_a_jump_becomes_a_ramp_and_is_counted():
    actions = np.array([[0.0, 0], [5, 5], [5, 0], [1.2, 0]])
    limited, counts = limits(**ALL).apply(actions, np.zeros(2), Motion())
    assert limited.tolist() == [[0, 0], [0.5, 1], [1, 0], [1.2, 0]]
    assert counts == {"range": 3, "step": 2}


def test_where_the_first_step_starts():
    def first(motion, **settings):
        return limits(**ALL, **settings).apply(np.full((3, 2), 2.0), np.zeros(2), motion)[0][:, 0].tolist()

    assert first(Motion()) == [2, 2, 2]
    assert first(Motion(), step_from_state=True) == [0.5, 1, 1.5]
    assert first(Motion(None, np.array([-1.0, 0])), step_from_state=True) == [-0.5, 0, 0.5]
    assert first(Motion(Prefix(np.ones((3, 2)), 2, "linear", 10)), step_from_state=True) == [1, 1, 1.5]
    with pytest.raises(RequestError, match="last_action: joint 0 is at 3, more than one step outside"):
        first(Motion(None, np.array([3.0, 0])))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("action_min = [0, 0, 0]", "action_min has 3 values, and the model's actions have 2"),
        ("action_min = []", "action_min has 0 values"),
        ("action_min = [0, 2]\naction_max = [1, 1]", "leave joint 1 no value"),
        ("action_max = [nan, 1]", "leave joint 0 no value"),
        ("action_min = [0, inf]", "leave joint 1 no value"),
        ("action_step = [0, 1]", "action_step.*greater than 0"),
        ("action_step = [nan, 1]", "action_step.*greater than 0"),
        ("step_from_state = true", "needs action_step"),
    ],
)
def test_bad_settings(tmp_path, settings, reason):
    (tmp_path / "qi.toml").write_text(settings)
    with pytest.raises(LoadError, match=reason):
        Limits(read_settings(tmp_path / "qi.toml", {}), SIGNATURE, find_layout(SIGNATURE))


def test_served_actions_are_limited_published_and_counted():
    free = load().infer(observe())["actions"]
    with serve(load(action_max=(0.5,) * 7)) as url, stock_client(url) as client:
        assert client.get_server_metadata()["action_max"] == [0.5] * 7
        np.testing.assert_array_equal(client.infer(observe())["actions"], np.minimum(free, 0.5))
        assert 0 < (free > 0.5).sum() == scrape(url)["qi_limited_total", "range"]


def test_infinity_is_never_clamped_into_an_action(monkeypatch):
    policy = load(action_max=(0.5,) * 7)
    monkeypatch.setattr(policy.engine, "run_batch", lambda variant: np.full((1, 10, 32), np.inf))
    with pytest.raises(RequestError, match="NaN or infinity"):
        policy.infer(observe())


def test_a_robots_file_limits_too_and_its_pose_starts_the_steps(tmp_path):
    (tmp_path / "arm.toml").write_text(ROBOT)
    policy = Policy.load(
        "random:pi05-tiny", preset=str(tmp_path / "arm.toml"), action_max=[1, 0], device="cpu"
    )
    assert policy.metadata["action_max"] == [0.5, 0]
    observation = sample_observation(policy.metadata["inputs"], 0) | {"pose": [0.3, 0], "seed": 0}
    assert abs(policy.infer(observation)["actions"][0, 0] - 0.3) == pytest.approx(0.01)
