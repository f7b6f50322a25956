"""A robot described in TOML, and the watch on its state."""

import logging
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Camera, Signature
from qi_models.joints import AlohaJoints, LegacyAlohaJoints
from qi_models.robot import BUILT_IN, Robot, read_robot
from qi_server import Policy
from qi_server.checks.scenes import make_scene
from qi_server.client import connect
from qi_server.ranges import CALLS_TO_SUSPECT, StateWatch
from tests.models.checks import assert_as_recorded, assert_refused
from tests.server.live import scrape, serve

ARM = """\
version = 1

[cameras]
"eyes/hand" = "wrist"
"eyes/above" = "observation.images.top"
"eyes/left" = "side"
"eyes/spare" = []

[state]
arm = ["a", "b", "c", "d", "e"]
hand = "grip"

[actions]
names = ["a", "b", "c", "d", "e", "grip"]
space = "joint_position"

[joints]
a.unit = "rad"
"""
DROID = """\
version = 1

[cameras]
wrist = "left_wrist_0_rgb"
scene = "base_0_rgb"

[state]
joints = ["j1", "j2", "j3", "j4", "j5", "j6", "j7", "hand"]

[actions]
names = ["j1", "j2", "j3", "j4", "j5", "j6", "j7", "hand"]

[openpi]
horizon = 15
delta = []
state_in_prompt = true
"""


def describe(saved, text, encoding="utf-8", newline=None, name="robot.toml"):
    path = saved.folder.with_name(name)
    path.write_text(text, encoding, newline=newline)
    saved.case.settings["preset"] = str(path)
    return saved


@pytest.fixture
def arm(checkpoint):
    saved = checkpoint("lerobot-pi05")
    old = saved.observation
    eyes = {"hand": "wrist", "above": "top", "left": "side"}
    saved.observation = {
        "eyes": {key: old[f"observation.images.{name}"] for key, name in eyes.items()},
        "arm": old["observation.state"][:5],
        "hand": old["observation.state"][5],
        "task": old["task"],
        "noise": old["noise"],
    }
    return saved


@pytest.fixture
def droid(checkpoint):
    saved = checkpoint("openpi-jax-pi05")
    old = saved.observation
    saved.observation = {
        "scene": old["observation/exterior_image_1_left"],
        "wrist": old["observation/wrist_image_left"],
        "joints": np.append(old["observation/joint_position"], old["observation/gripper_position"]),
        "prompt": old["prompt"],
        "noise": old["noise"],
    }
    return saved


def test_a_file_gives_a_lerobot_checkpoint_other_keys_and_publishes_its_joints(arm):
    assert_as_recorded(describe(arm, ARM))
    metadata = arm.load().metadata
    assert list(metadata["inputs"]) == ["eyes/hand", "eyes/above", "eyes/left", "arm", "hand"]
    assert metadata["state_units"] == metadata["action_units"] == ["rad", *[None] * 5]
    assert (metadata["action_names"][-1], metadata["action_space"]) == ("grip", "joint_position")
    with arm.tensors("*_normalizer*") as statistics:
        quantiles = np.stack([statistics[f"observation.state.{name}"] for name in ("q01", "q99")], 1)
    np.testing.assert_allclose(metadata["state_range"], quantiles, rtol=1e-6)


def test_a_file_stands_for_an_openpi_config(droid):
    assert_as_recorded(describe(droid, DROID))
    offsets = (
        describe(droid, DROID.replace("delta = []", 'delta = ["j2", "j7"]')).actions() - droid.case.actions
    )
    expected = droid.observation["joints"] * [0, 1, 0, 0, 0, 0, 1, 0]
    np.testing.assert_allclose(offsets, np.tile(expected, (15, 1)), atol=1e-4)
    assert np.abs(describe(droid, DROID.replace("true", "false")).actions() - droid.case.actions).max() > 0.01


@pytest.mark.parametrize(
    ("robot", "dropped"),
    [("libero", None), ("droid", None), ("aloha", '["cam_low"]'), ("unitree_g1", '["cam_low"]')],
)
def test_a_copy_of_a_built_in_file_acts_as_the_preset(tmp_path, robot, dropped):
    text = BUILT_IN[robot].read_text()
    (tmp_path / "copy.toml").write_text(text.replace(dropped, "[]") if dropped else text)
    preset, copy = (
        Policy.load("random:pi05-tiny", device="cpu", preset=name)
        for name in (robot, str(tmp_path / "copy.toml"))
    )
    scene = make_scene(preset.reader, 0)
    assert copy.metadata == preset.metadata
    np.testing.assert_array_equal(copy.infer(scene)["actions"], preset.infer(scene)["actions"])


def test_the_files_limits_bound_the_actions(arm):
    actions = describe(arm, f"{ARM}b = {{ low = -0.1, high = 0.2 }}\n").actions()
    expected = arm.case.actions.copy()
    expected[:, 1] = expected[:, 1].clip(-0.1, 0.2)
    assert (expected != arm.case.actions).any()
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    stepped = describe(arm, f"{ARM}grip.step = 0.05\n").actions()[:, 5]
    assert np.abs(np.diff(stepped, prepend=arm.observation["hand"])).max() == pytest.approx(0.05)


def test_an_optional_camera_goes_by_the_robots_key(arm):
    del describe(arm, ARM).observation["eyes"]["left"]
    with pytest.raises(RequestError, match="eyes/left: missing"):
        arm.actions()
    assert arm.actions(optional_cameras=["eyes/left"]).shape == (50, 6)


@pytest.mark.parametrize(
    "saving", [{"encoding": "utf-8-sig"}, {"newline": "\r\n"}, {"name": "Mein Roboter (2) é.TOML"}], ids=str
)
def test_a_file_saved_elsewhere_reads_the_same(arm, saving):
    assert_as_recorded(describe(arm, ARM, **saving))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "version"),
        ("version = 1", 'version = 1\nname = "arm"', "name"),
        ("[cameras]", "[Cameras]", "cameras: Field required...Cameras"),
        ('"rad"', '"RAD"', "joints.a.unit...'rad'"),
        ('"rad"', "rad", "cannot be read as TOML"),
        ("a.unit", "A.unit", "joints.A: expected one of a, b"),
        ('a.unit = "rad"', "a = { low = 1, high = 0 }", "joints.a: low is above high"),
        ('a.unit = "rad"', "a.step = nan", "joints.a.step"),
        ('a.unit = "rad"', "a.step = true", "joints.a.step"),
        ('a.unit = "rad"', "a.hihg = 1", "joints.a.hihg"),
        ('"side"', '"Side"', "no camera for observation.images.side"),
        ('"side"', '"side "', "cameras.eyes/left"),
        ('"side"', '"wrist"', "'wrist' is there twice"),
        ("[]", '"front"', "eyes/spare goes to none of the model's"),
        ("[]", '"top"', "eyes/spare goes to none of the model's"),
        ('"observation.images.top"\n"eyes/left" = "side"', '["top", "side"]', "goes to several"),
        (
            'hand = "grip"',
            'hand = ["grip", "more"]',
            "7 state values and 6 actions; the checkpoint has 6 and 6",
        ),
        ('hand = "grip"', 'prompt = "grip"', "'prompt' has another meaning"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(arm, old, new, cause):
    assert old in ARM
    assert_refused(describe(arm, ARM.replace(old, new)), f"robot.toml...{cause}")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (DROID[DROID.index("[openpi]") :], "", "needs an [openpi] table"),
        ("delta = []", "", "openpi.delta: Field required"),
        ("delta = []", 'delta = ["J1"]', "'J1' is not an action"),
        ("horizon = 15", 'horizon = 15\ndefault_prompt = "a\xa0cup"', "has an invisible character"),
        ("state_in_prompt = true", "", "needs openpi.state_in_prompt"),
        ('"left_wrist_0_rgb"', '"left_wrist_rgb"', "wrist goes to none of the model's"),
        ("horizon = 15", 'horizon = 15\nconvention = "aloha"', "aloha needs 14"),
        ("horizon = 15", 'horizon = 15\noptional_cameras = "hand"', "'hand' is not a key under cameras"),
        (
            "horizon = 15",
            'horizon = 15\nstatistics = "lab/arm"',
            "lab/arm/norm_stats.json are missing...droid",
        ),
    ],
)
def test_what_openpi_does_not_record_must_be_in_the_file(droid, old, new, cause):
    assert_refused(describe(droid, DROID.replace(old, new)), cause)


def test_joints_in_another_order_are_refused(droid, checkpoint):
    text = DROID.replace('joints = ["j1", "j2"', 'joints = ["j2", "j1"').replace("delta = []", 'delta = "j1"')
    assert_refused(describe(droid, text), "'j1' has different places")
    saved = checkpoint("lerobot-pi05")
    with saved.json("config.json") as config:
        config["action_feature_names"] = ["b", "a", "c", "d", "e", "grip"]
    assert_refused(describe(saved, ARM), "in another order: b, a")


def test_a_missing_or_utf_16_file_is_named(arm):
    assert_refused(describe(arm, ARM, "utf-16"), "robot.toml cannot be read as TOML in UTF-8")
    assert_refused(arm, "absent.toml...No such file", preset="absent.toml")


@given(st.data())
def test_any_edit_of_a_file_is_read_or_refused(tmp_path_factory, data):
    text, path = BUILT_IN["aloha"].read_text(), tmp_path_factory.getbasetemp() / "edited.toml"
    start = data.draw(st.integers(0, len(text)))
    path.write_text(
        text[:start]
        + data.draw(st.text('[]{}"=.,\n a1#', max_size=3))
        + text[start + data.draw(st.integers(0, 30)) :]
    )
    try:
        assert isinstance(read_robot(str(path)), Robot)
    except LoadError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("joints", [AlohaJoints(), LegacyAlohaJoints()])
def test_alohas_ranges_and_actions_map_back_to_the_robots_units(joints):
    low, high = np.linspace(0.1, 0.4, 14), np.linspace(0.5, 0.8, 14)
    in_model = np.sort([joints.to_model(low), joints.to_model(high)], 0).T
    np.testing.assert_allclose(joints.state_range(tuple(map(tuple, in_model))), np.stack([low, high], 1))
    np.testing.assert_allclose(joints.from_robot(joints.to_robot(low[None])), low[None])


def test_a_state_far_outside_training_is_served_counted_and_logged(arm, caplog):
    policy = describe(arm, ARM).load()
    low, high = policy.metadata["state_range"][5]
    with serve(policy) as url, connect(url) as client:
        for widths in (0.9, 1.1, 50):
            client.infer(arm.observation | {"hand": high + widths * (high - low)})
        assert scrape(url)["qi_far_states_total",] == 2
    assert caplog.text.count("far outside training's") == 1
    assert "State 'grip' is" in caplog.text


def watch(ranges, unit=None):
    names = [f"j{index}" for index in range(len(ranges))]
    robot = Robot.model_validate(
        {"version": 1, "name": "arm.toml", "cameras": {"top": "top"}, "state": {"state": names}}
        | {"actions": {"names": names}, "joints": {name: {"unit": unit} for name in names}}
    )
    sizes = len(names), len(names), (1, 32)
    return StateWatch(Signature((Camera(("top",), (8, 8)),), ("state",), *sizes, robot, state_range=ranges))


DEGREES, RADIANS = ((-110, 120), (-90, 100), (0, 1)), ((-2, 2), (-0.1, 0.1), (0, 1))


@pytest.mark.parametrize(
    ("ranges", "scale", "warns"),
    [(DEGREES, math.pi / 180, True), (DEGREES, 1, False), (RADIANS, 0.001, False)],
)
def test_radians_sent_to_a_model_trained_on_degrees(caplog, ranges, scale, warns):
    watching = watch(ranges)
    for call in range(3 * CALLS_TO_SUSPECT):
        assert not watching.is_far(np.array([call * scale, -call * scale, 0.5]))
    assert caplog.text.count("radians to a model trained on degrees") == warns


@pytest.mark.parametrize(
    ("ranges", "unit", "warns"),
    [(DEGREES, "rad", True), (RADIANS, "deg", True), (DEGREES, "deg", False), (RADIANS, "rad", False)],
)
def test_a_stated_unit_that_the_statistics_contradict(caplog, ranges, unit, warns):
    watch(ranges, unit)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * warns


def test_the_manuals_example_is_a_robot(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/robots.md").read_text("utf-8")
    (tmp_path / "arm.toml").write_text(page.partition("```toml")[2].partition("```")[0])
    policy = Policy.load("random:pi05-tiny", device="cpu", preset=str(tmp_path / "arm.toml"))
    assert policy.infer(make_scene(policy.reader, 0))["actions"].shape == (50, 6)
