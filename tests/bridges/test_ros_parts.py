"""The bridge's messages, joints and pairing, without a network."""

import math
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qi_models.errors import LoadError, RequestError
from qi_models.files import validate
from qi_server.images import read_image
from qi_server.ros import messages
from qi_server.ros.config import Config
from qi_server.ros.joints import match_joints
from qi_server.ros.sensors import Sensors
from tests.bridges.ros_robot import ROS, compressed, encode, image, joint_state, qi_type, read_trajectory

NOW = 1000.0
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 10, 4), np.uint8)
METADATA = {
    "inputs": {
        "top": {"shape": [8, 8, 3], "optional": False},
        "wrist": {"shape": [8, 8, 3], "optional": True},
        "arm": {"shape": [1]},
        "hand": {"shape": [1]},
    },
    "action_space": "joint_position",
    "state_names": ["pan", "slide"],
    "state_units": ["deg", "mm"],
    "action_names": ["pan", "slide"],
    "action_units": ["deg", "mm"],
}
CONFIG = {"version": 1, "rate_hz": 10, "images": {"top": "/top"}, "trajectories": {"/arm": ["slide", "pan"]}}


def start(config=None, metadata=None):
    config, metadata = validate(CONFIG | (config or {}), Config, "file"), METADATA | (metadata or {})
    state, groups = match_joints(config, metadata)
    return Sensors(config, metadata["inputs"], state), groups


def add(sensors, message, now=NOW, key="top", little_endian=True):
    received = qi_type(message).deserialize(encode(message, little_endian))
    sensors.add_joints(received, now) if hasattr(message, "name") else sensors.add_frame(key, received, now)


def joints(stamp, pan=0.0, **changes):
    return joint_state({"slide": 0.002, "pan": pan}, stamp, **changes)


def test_the_types_are_ros_2s():
    assert len(messages.TYPE_HASHES) == 5
    for name, digest in messages.TYPE_HASHES.items():
        kind = getattr(messages, name)
        package = kind.__idl_typename__.removesuffix(f"::msg::dds_::{name}_")
        assert ROS.hash_rihs01(f"{package}/msg/{name}") == f"RIHS01_{digest}"
        assert [field for field, _ in ROS.fielddefs[f"{package}/msg/{name}"][1]] == [*kind.__annotations__]


@pytest.mark.parametrize("little_endian", [True, False])
@pytest.mark.parametrize(
    "encoding, order",
    [("rgb8", [0, 1, 2]), ("bgr8", [2, 1, 0]), ("rgba8", [0, 1, 2, 3]), ("bgra8", [2, 1, 0, 3])],
)
def test_frames_become_rgb_and_joints_the_servers_units(encoding, order, little_endian):
    sensors, _ = start()
    add(sensors, image(PIXELS[..., order], NOW, encoding, padding=3), little_endian=little_endian)
    add(sensors, joints(NOW, math.pi / 2), little_endian=little_endian)
    observation = sensors.observe(NOW)
    assert np.array_equal(read_image("top", observation.pop("top")), PIXELS[..., :3])
    assert observation == {"arm": pytest.approx([90]), "hand": pytest.approx([2])}


def test_velocities_are_scaled_never_offset_and_end_at_rest():
    _, groups = start({"joints": {"pan": {"scale": -2, "offset": 1}}}, {"action_space": "joint_velocity"})
    trajectory = read_trajectory(groups["/arm"].trajectory(np.array([[1, 2], [3, 4]]), 5.5, 10).serialize())
    assert (trajectory.start, trajectory.names, trajectory.times) == (5.5, ["slide", "pan"], [0.1, 0.2, 0.3])
    assert trajectory.velocities.tolist() == [[0.002, -2], [0.004, -6], [0, 0]]
    assert not trajectory.positions.size


def test_a_speed_in_the_state_is_read_from_the_velocities():
    metadata = {"state_names": ["pan", "speed"], "state_units": ["deg", "deg/s"]}
    sensors, _ = start({"joints": {"speed": {"name": "pan"}}}, metadata)
    add(sensors, image(PIXELS[..., :3], NOW))
    add(sensors, joints(NOW, velocity=np.array([0, math.pi])))
    assert sensors.observe(NOW)["hand"] == pytest.approx([180])


def test_joints_are_paired_with_the_frames_moment_once():
    sensors, _ = start()
    for step in range(10):
        add(sensors, joints(NOW - 0.1 + step / 100, math.radians(step)))
    add(sensors, image(PIXELS[..., :3], NOW - 0.069))
    assert sensors.observe(NOW)["arm"] == pytest.approx([3])
    assert sensors.observe(NOW) is None
    with pytest.raises(RequestError, match="/top: nothing has come within"):
        sensors.observe(NOW + 0.15)


def test_a_missing_joint_and_stamps_far_apart_make_no_observation():
    sensors, _ = start()
    add(sensors, image(PIXELS[..., :3], NOW - 0.1))
    add(sensors, joint_state({"pan": 0}, NOW - 0.1))
    with pytest.raises(RequestError, match="the joint slide: nothing has come"):
        sensors.observe(NOW)
    add(sensors, joints(NOW))
    with pytest.raises(RequestError, match="/top and the joint slide have no stamps within max_skew_s"):
        sensors.observe(NOW)


@pytest.mark.parametrize(
    "message, reason",
    [
        (joints(NOW - 1), "older than max_sensor_age_s"),
        (joints(NOW + 1), "in the future"),
        (joints(NOW, math.nan), "pan has no finite position"),
        (joints(NOW, position=np.zeros(1)), "has no finite position"),
        (joints(NOW, name=["pan", "pan"]), "named twice"),
        (image(PIXELS[..., :2], NOW, "yuv422"), "got the encoding 'yuv422'"),
        (image(PIXELS[..., :3], NOW, height=9), "240 bytes do not make 10x9"),
        (image(PIXELS[..., :3], NOW, width=11), "do not make 11x8"),
        (compressed(b"x", NOW, "rgb8; jpeg compressed rgb8"), "got the format"),
        (compressed(b"x", NOW, "bayer_rggb8; png compressed "), "got the format"),
    ],
)
def test_a_bad_message_is_refused(message, reason):
    sensors, _ = start({"compressed_images": {"wrist": "/wrist"}})
    with pytest.raises(RequestError, match=reason):
        add(sensors, message, key="wrist" if hasattr(message, "format") else "top")


SIDES = st.integers(0, 4) | st.integers(0, 2**32 - 1)


@given(SIDES, SIDES, st.integers(0, 20) | SIDES, st.integers(0, 64), st.sampled_from(["rgb8", "bgra8", ""]))
def test_an_image_of_any_dimensions_is_read_or_refused(height, width, step, size, encoding):
    size = height * step if height * step < 100 and size % 4 else size
    message = image(
        PIXELS, NOW, encoding, height=height, width=width, step=step, data=np.zeros(size, np.uint8)
    )
    with suppress(RequestError):
        add(start()[0], message)
        assert 0 < 3 * height * width <= size


def test_joint_states_of_any_shape_give_finite_states_or_none():
    draw, (sensors, _), observed = random.Random(0), start(), 0
    for now in NOW + np.arange(2000) / 100:
        names = draw.choices(["pan", "slide", "other"], k=draw.randrange(4))
        values = np.array(
            draw.choices([0.5, -1, math.inf, math.nan, 1e308], [9, 9, 1, 1, 1], k=draw.randrange(4))
        )
        add(sensors, image(PIXELS[..., :3], now), now)
        with suppress(RequestError):
            add(sensors, joints(now + draw.gauss(0, 0.05), name=names, position=values), now)
            if observation := sensors.observe(now):
                assert np.isfinite([observation["arm"], observation["hand"]]).all()
                observed += 1
    assert observed > 20


@pytest.mark.parametrize(
    "config, metadata, reason",
    [
        ({}, {"action_space": None}, "of no declared space"),
        ({}, {"action_space": "end_effector_pose"}, "actions are end_effector_pose"),
        ({}, {"action_units": ["deg", "fraction"]}, "joints.slide.scale: the server's unit is fraction"),
        ({}, {"state_units": [None, "mm"]}, "joints.pan.scale: the server's unit is not declared"),
        ({}, {"state_units": ["deg/s", "mm"]}, "joints.pan.state"),
        ({}, {"action_units": ["deg/s", "mm"]}, "joints.pan.action"),
        (
            {"joints": {"slide": {"scale": 1}}},
            {"action_space": "joint_velocity", "action_units": ["deg", "percent"]},
            "joints.slide.action",
        ),
        ({"joints": {"slide": {"action": "velocity"}}}, {}, "both positions and velocities"),
        ({"joints": {"pan": {"scale": 0}}}, {}, "joints.pan.scale"),
        ({"joints": {"Pan": {}}}, {}, "joints.Pan: the server's joints are pan, slide"),
        ({"joints": {"pan": {"name": "slide"}}}, {}, "the same value"),
        ({"trajectories": {"/arm": ["pan"]}}, {}, "expected once each pan, slide"),
        ({"trajectories": {"/a": ["pan", "slide"], "/b": ["pan"]}}, {}, "expected once each"),
        ({"images": {"wrist": "/wrist"}}, {}, "the server takes top, wrist .optional."),
        ({"images": {"top": "/top", "side": "/side"}}, {}, "the server takes"),
        ({"images": {"top": "/top", "wrist": "/top"}}, {}, "'/top' is there twice"),
        ({"images": {"top": "top"}}, {}, "images.top: String should match"),
        ({"version": 2}, {}, "version"),
        ({"rate": 10}, {}, "rate: Extra inputs"),
    ],
)
def test_a_file_that_leaves_doubt_stops_the_start(config, metadata, reason):
    with pytest.raises(LoadError, match=reason):
        start(config, metadata)


@given(st.lists(st.text("abé", max_size=9), min_size=1, max_size=4), st.integers(1, 3), st.integers(0, 3))
def test_a_trajectory_has_the_bytes_that_cyclonedds_would_write(names, length, place):
    rows, field = np.random.default_rng(0).normal(size=(length, len(names))), messages.POINT_LISTS[place]
    points = [
        messages.JointTrajectoryPoint(
            **dict.fromkeys(messages.POINT_LISTS, ()) | {field: row.tolist()},
            time_from_start=messages.Duration(*divmod(tick * 5 * 10**8, 10**9)),
        )
        for tick, row in enumerate(rows, 1)
    ]
    expected = messages.JointTrajectory(messages.Header(messages.Time(7, 0), ""), names, points)
    assert messages.trajectory(7, names, field, rows, 2).serialize() == expected.serialize()
