"""Raw observation to actions in the robot's units, against what LeRobot and upstream themselves gave."""

import numpy as np
import pytest

from scripts.fastwam_recordings import COMMITTED, VIDEO, thin_out
from scripts.recordings import TOLERANCE, draw_observation, read_cases

UPSTREAM = [
    pytest.param(name, case, id=f"{name}-{case.name}")
    for name in ("upstream-libero", "upstream-robotwin")
    for case in read_cases(COMMITTED / name)
]


def assert_equal(policy, case):
    observation = draw_observation(case.outline, case.name)
    assert list(policy.model.processor.token_ids(policy.reader.read(observation).prompt)) == case.tokens
    actions = policy.infer(observation)["actions"]
    np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE, err_msg=case.name)


@pytest.mark.parametrize("name", ["lerobot", "lerobot-custom"])
def test_actions_equal_lerobots_whatever_came_before(recorded, name):
    saved = recorded(name)
    policy = saved.load()
    for case in [*saved.cases, *reversed(saved.cases)]:
        assert_equal(policy, case)


@pytest.mark.parametrize(("name", "case"), UPSTREAM)
def test_actions_equal_upstreams(recorded, name, case):
    assert_equal(recorded(name).load(**case.settings), case)


def test_the_cases_reach_every_graph_and_a_prompt_without_padding(recorded):
    saved = recorded("lerobot")
    policy = saved.load()
    observations = [policy.reader.read(draw_observation(case.outline, case.name)) for case in saved.cases]
    processor = policy.model.processor
    assert {processor.encode(each).variant.keys for each in observations} == {*processor.key_buckets}
    assert [call.variant.keys for call in processor.samples(observations[-1])] == [*processor.key_buckets]
    assert len(saved.cases[-1].tokens) == processor.max_tokens


@pytest.mark.parametrize("name", ["lerobot", "lerobot-custom", "upstream-libero", "upstream-robotwin"])
def test_each_input_moves_the_actions_far_more_than_the_tolerance(recorded, name):
    saved = recorded(name)
    policy, changes = saved.load(), draw_observation(saved.case.outline, "other")
    changes |= {"task" if "task" in changes else "prompt": "fold the towel"}
    changes["noise"] = np.ones(policy.metadata["noise_shape"], np.float32)
    assert len(changes) >= 5
    for key, value in changes.items():
        moved = policy.infer(saved.observation | {key: value})["actions"] - saved.case.actions
        assert np.abs(moved[:, :-1]).max() > 50 * TOLERANCE, key  # A gripper's flip would prove too little.


@pytest.mark.parametrize("change", [{"variant": "base"}, {"variant": "idm"}, {"shift": 1}])
def test_the_variant_and_the_shift_matter(recorded, change):
    saved = recorded("upstream-libero")
    (joint,) = (case for case in saved.cases if case.name == "joint")
    actions = saved.load(**joint.settings | change).infer(draw_observation(joint.outline, "joint"))["actions"]
    assert np.abs(actions - joint.actions)[:, :-1].max() > 50 * TOLERANCE


@pytest.mark.parametrize("name", ["lerobot", "lerobot-custom", "upstream-libero"])
def test_predicted_frames_equal_the_training_stacks_and_change_no_action(recorded, name):
    saved = recorded(name)
    case, expected = saved.cases[-1], np.load(COMMITTED / name / VIDEO).astype(int)
    policy = saved.load(**case.settings, predict_frames=True)
    errors = abs(thin_out(policy.predict_frames(draw_observation(case.outline, case.name))) - expected)
    # A value at the edge of a level may fall to either side.
    assert errors.max() <= 1 and errors.mean() < 0.01
    assert_equal(policy, case)
    other = thin_out(policy.predict_frames(draw_observation(case.outline, "other")))
    assert (abs(other - expected).mean((1, 2, 3)) > 1).all()
