"""Against what LeRobot and upstream themselves gave, beyond what test_conformance.py compares."""

import numpy as np
import pytest

from scripts.fastwam_recordings import COMMITTED, VIDEO, thin_out
from scripts.recordings import TOLERANCE, draw_observation


def assert_equal(policy, case):
    observation = draw_observation(case.outline, case.name)
    actions = policy.infer(observation)["actions"]
    np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE, err_msg=case.name)


@pytest.mark.parametrize("name", ["lerobot", "lerobot-custom", "upstream-libero", "upstream-robotwin"])
def test_token_ids_equal_the_training_stacks(recorded, name):
    saved = recorded(name)
    policy = saved.load()
    for case in saved.cases:
        prompt = policy.reader.read(draw_observation(case.outline, case.name)).prompt
        assert list(policy.model.processor.token_ids(prompt)) == case.tokens


def test_the_cases_reach_every_graph_and_a_prompt_without_padding(recorded):
    saved = recorded("lerobot")
    policy = saved.load()
    observations = [policy.reader.read(draw_observation(case.outline, case.name)) for case in saved.cases]
    processor = policy.model.processor
    assert {processor.encode(each).variant.keys for each in observations} == {*processor.key_buckets}
    assert [call.variant.keys for call in processor.samples(observations[-1])] == [*processor.key_buckets]
    assert len(saved.cases[-1].tokens) == processor.max_tokens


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
