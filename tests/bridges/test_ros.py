"""`qi ros` between a live server and a robot, over real DDS."""

import io
import os
import signal
import subprocess
import time

import numpy as np
import PIL.Image
import pytest

from qi_models.files import read_toml
from qi_server.samples import sample_observation
from tests.bridges.cpp_driver import ROOT
from tests.bridges.ros_robot import (
    ENVIRONMENT,
    bridge_command,
    bridged_robot,
    compressed,
    encode,
    image,
    joint_state,
    ros,
)
from tests.server.live import load, serve

EXAMPLE = read_toml(ROOT / "deploy/ros.toml")
(LEFT, LEFT_JOINTS), (RIGHT, RIGHT_JOINTS) = EXAMPLE["trajectories"].items()
((HIGH, HIGH_TOPIC),) = EXAMPLE["images"].items()
PATIENT = {
    "rate_hz": 10,
    "reliable_sensors": True,
    "max_sensor_age_s": 30,
    "pacing": {"max_age_s": 60, "max_late_s": 1},
}
SCALE, OFFSET = np.tile([1] * 6 + [0.04], 2), np.tile([0] * 6 + [0.02], 2)


@pytest.fixture
def policy(monkeypatch):
    """Its noise is the same at every call, and it keeps the observations that it saw."""
    policy = load(preset="aloha")
    prepare, seen = policy.prepare, []

    def seeded(message, *rest):
        seen.append(message)
        return prepare(message | {"seed": 0}, *rest)

    monkeypatch.setattr(policy, "prepare", seeded)
    monkeypatch.setattr(policy, "seen", seen, raising=False)
    return policy


@pytest.fixture
def robot(policy, tmp_path):
    with (
        serve(policy, api_key="secret") as url,
        bridged_robot(EXAMPLE | PATIENT | {"url": url}, tmp_path, QI_API_KEY="secret") as robot,
    ):
        policy.seen.clear()
        yield robot


def scene(seed):
    return sample_observation(load(preset="aloha").metadata["inputs"], seed, frame=(48, 64))


def show(robot, observation, stamp=None):
    """The arms publish apart, in their own order, beside a joint that the model does not know."""
    stamp = stamp or time.time()
    robot.publish(HIGH_TOPIC, image(observation[HIGH][..., ::-1], stamp, "bgr8", padding=5))
    for key, topic in EXAMPLE["compressed_images"].items():
        file = io.BytesIO()
        PIL.Image.fromarray(observation[key]).save(file, "PNG")
        robot.publish(topic, compressed(file.getvalue(), stamp))
    positions = dict(zip(LEFT_JOINTS + RIGHT_JOINTS, observation["state"] * SCALE + OFFSET, strict=True))
    for names in (LEFT_JOINTS, RIGHT_JOINTS):
        message = joint_state({"wheel": 9} | {name: positions[name] for name in sorted(names)}, stamp)
        robot.publish("/joint_states", message)


def next_plan(robot):
    (left,), (right,) = (robot.until(lambda t=topic: robot.trajectories(t)) for topic in (LEFT, RIGHT))
    assert (left.names, right.names, left.start) == (LEFT_JOINTS, RIGHT_JOINTS, right.start)
    assert left.times == pytest.approx(np.arange(1, len(left.times) + 1) / 10)
    assert not left.velocities.size
    return left.start, (np.hstack([left.positions, right.positions]) - OFFSET) / SCALE


def test_messages_become_the_policys_trajectories_and_an_empty_task_stops_them(robot, policy):
    show(robot, scene(0))
    time.sleep(0.3)
    assert not policy.seen
    before = time.time()
    robot.set_task(scene(0)["prompt"])
    start, first = next_plan(robot)
    assert before < start < time.time()
    np.testing.assert_allclose(first, policy.infer(scene(0))["actions"], atol=1e-6)

    show(robot, scene(1))
    start_again, second = next_plan(robot)
    committed, played = policy.seen[-1]["committed_actions"], round((start_again - start) * 10)
    np.testing.assert_allclose(committed, first[-len(committed) :], atol=1e-12)
    skipped = played - (len(first) - len(committed))
    np.testing.assert_allclose(second, policy.infer(policy.seen[-1])["actions"][skipped:], atol=1e-12)

    robot.set_task("")
    stop, hold = next_plan(robot)
    assert hold.tolist() == [second[round((stop - start_again) * 10)].tolist()]


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGSTOP, signal.SIGCONT]])
def test_a_bridge_that_ends_or_stalls_holds_the_robot_where_it_is(robot, numbers):
    robot.set_task("wave")
    show(robot, scene(0))
    start, plan = next_plan(robot)
    for number in numbers:
        robot.process.send_signal(number)
        time.sleep(1.3 * (number == signal.SIGSTOP))
    stop, hold = next_plan(robot)
    assert hold.tolist() == [plan[round((stop - start) * 10)].tolist()]


def test_bad_messages_move_nothing_and_the_bridge_goes_on(robot, policy):
    robot.set_task("wave")
    show(robot, scene(0), time.time() - 60)
    robot.until(lambda: "/joint_states was refused: its stamp is older" in robot.log())
    robot.publish(HIGH_TOPIC, image(np.zeros((3000, 4000, 3), np.uint8)))
    robot.until(lambda: "oversize" in robot.log())
    assert not policy.seen

    show(robot, scene(0) | {HIGH: np.zeros((4, 4, 3), np.uint8)})
    robot.until(lambda: "images/cam_high: got 4x4" in robot.log())
    task = ros("std_msgs/String", data="stop")
    robot.publish("/qi/task", task, encode(task).replace(b"stop", b"st\xffp"))
    robot.until(lambda: "not UTF-8" in robot.log() and "The task is now ''" in robot.log())
    assert not robot.trajectories(LEFT)

    show(robot, scene(1))
    robot.set_task(scene(1)["prompt"])
    np.testing.assert_allclose(next_plan(robot)[1], policy.infer(scene(1))["actions"], atol=1e-6)


@pytest.mark.parametrize(
    "preset, variables, reason",
    [
        ("libero", {"QI_API_KEY": "secret"}, "the server's actions are end_effector_delta"),
        ("aloha", {"QI_API_KEY": "wrong"}, "HTTP 401"),
        ("aloha", {"QI_API_KEY": "secret", "ROS_DOMAIN_ID": "x"}, "ROS_DOMAIN_ID: got 'x'"),
    ],
)
def test_a_start_that_cannot_work_ends_in_one_line(tmp_path, preset, variables, reason):
    with serve(load(preset=preset), api_key="secret") as url:
        command = bridge_command(EXAMPLE | {"url": url}, tmp_path)
        result = subprocess.run(
            command, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True
        )
    assert result.returncode == 1 and reason in result.stderr and result.stderr.count("\n") == 1
