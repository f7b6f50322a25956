"""Raw observation to actions in the robot's units, against what LeRobot and openpi themselves gave."""

import numpy as np
import pytest

from qi_models.interface import Options
from qi_models.paligemma.openpi import CONFIGS
from qi_models.registry import open_model
from qi_server import Policy
from qi_server.observation import ObservationReader
from scripts.recordings import COMMITTED, TOLERANCE, draw_observation, read_cases

RECORDINGS = {path.parent.name: read_cases(path.parent) for path in sorted(COMMITTED.glob("*/cases.jsonl"))}
CASES = [
    pytest.param(name, case, id=f"{name}-{case.name}") for name in RECORDINGS for case in RECORDINGS[name]
]


@pytest.mark.parametrize(("name", "case"), CASES)
def test_actions_equal_the_training_stacks(restored, name, case):
    policy = Policy.load(restored(name), device="cpu", **case.settings)
    actions = policy.infer(draw_observation(case.outline, case.name))["actions"]
    np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
@pytest.mark.parametrize(("name", "case"), CASES)
def test_token_ids_equal_the_training_stacks_in_either_format(restored, name, case, file):
    options = Options(tokenizer=restored(name) / "tokenizer" / file, **case.settings)
    processor = open_model(str(restored(name)), options).processor
    message = draw_observation(case.outline, case.name)
    call = processor.encode(ObservationReader(processor.signature).read(message))
    assert call.arrays["tokens"].tolist() == case.tokens


def test_every_openpi_config_is_recorded():
    recorded = {case.name for name, cases in RECORDINGS.items() if "openpi" in name for case in cases}
    assert recorded == {name for name in CONFIGS if "unitree_g1" not in name and "fast" not in name}


@pytest.mark.parametrize("name", RECORDINGS)
def test_each_input_moves_the_actions_far_more_than_the_tolerance(checkpoint, name):
    saved = checkpoint(name)
    policy, other = saved.load(), draw_observation(saved.case.outline, "other")
    changes = {key: {key: value} for key, value in other.items() if isinstance(value, np.ndarray)}
    for key in other.get("images", {}).keys() - {"cam_low"}:
        changes[key] = {"images": saved.observation["images"] | {key: other["images"][key]}}
    changes["prompt"] = {"task" if "task" in other else "prompt": "fold the towel"}
    if "state" in other:
        changes["state"] = {"state": other["state"][::-1]}
    assert len(changes) >= 5  # Two or three cameras, the state, the prompt and the noise.

    # The state must reach the actions through the network, not only as the offset of relative ones.
    offsets = policy.model.processor.relative
    for key, change in changes.items():
        moved = policy.infer(saved.observation | change)["actions"] - saved.case.actions
        if "state" in key:
            moved = np.delete(moved, offsets, 1)
        assert np.abs(moved).max() > 50 * TOLERANCE, key


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-pi0"])
def test_an_earlier_call_leaves_no_trace(restored, name):
    cases = RECORDINGS[name]
    policy = Policy.load(restored(name), device="cpu", **cases[-1].settings)
    for case in [*cases, *reversed(cases)]:
        actions = policy.infer(draw_observation(case.outline, case.name))["actions"]
        np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE)
