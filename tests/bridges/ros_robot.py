"""The robot's side of the ROS 2 bridge. Its messages are written and read by rosbags, not by Qi."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tomlkit
from cyclonedds.idl import make_idl_struct
from rosbags.typesys import Stores, get_typestore

from qi_server.ros import messages
from qi_server.ros.node import Node
from tests.server.live import until

BRIDGE = ("qi_server", "ros")
ROS = get_typestore(Stores.ROS2_JAZZY)
ENVIRONMENT = {"ROS_LOCALHOST_ONLY": "1", "ROS_DOMAIN_ID": str(os.getpid() % 100), "CYCLONEDDS_URI": ""}


def ros(kind, **fields):
    return ROS.types[kind.replace("/", "/msg/")](**fields)


def header(stamp):
    sec, nanosec = divmod(int((stamp or time.time()) * 1e9), 10**9)
    return ros(
        "std_msgs/Header", stamp=ros("builtin_interfaces/Time", sec=sec, nanosec=nanosec), frame_id="a"
    )


def image(pixels, stamp=None, encoding="rgb8", padding=0, **changes):
    height, width = pixels.shape[:2]
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (0, padding)))
    fields = {"height": height, "width": width, "step": rows.shape[1], "data": rows.ravel()} | changes
    return ros("sensor_msgs/Image", header=header(stamp), encoding=encoding, is_bigendian=0, **fields)


def compressed(file, stamp=None, format="bgr8; png compressed bgr8"):
    data = np.frombuffer(file, np.uint8)
    return ros("sensor_msgs/CompressedImage", header=header(stamp), format=format, data=data)


def joint_state(positions, stamp=None, **changes):
    fields = {
        "name": [*positions],
        "position": np.array([*positions.values()], float),
        "velocity": np.zeros(0),
    }
    return ros("sensor_msgs/JointState", header=header(stamp), effort=np.zeros(0), **fields | changes)


def encode(message, little_endian=True):
    return bytes(ROS.serialize_cdr(message, message.__msgtype__, little_endian=little_endian))


def qi_type(message):
    return getattr(messages, message.__msgtype__.rpartition("/")[2])


def seconds(span):
    return span.sec + span.nanosec / 1e9


def read_trajectory(data):
    trajectory = ROS.deserialize_cdr(data, "trajectory_msgs/msg/JointTrajectory")
    return SimpleNamespace(
        start=seconds(trajectory.header.stamp),
        names=trajectory.joint_names,
        times=[seconds(point.time_from_start) for point in trajectory.points],
        positions=np.array([point.positions for point in trajectory.points]),
        velocities=np.array([point.velocities for point in trajectory.points]),
    )


@cache
def node():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/isolated"
    with patch.dict(os.environ, ENVIRONMENT):
        return Node(limits="")


class Robot:
    def __init__(self, topics, process, log):
        kind = make_idl_struct(
            "JointTrajectory",
            "trajectory_msgs::msg::dds_::JointTrajectory_",
            messages.JointTrajectory.__annotations__,
        )
        kind.deserialize = read_trajectory
        self.process, self.log, self._writers = process, log.read_text, {}
        self._readers = {topic: node().reader(topic, kind, 100) for topic in topics}

    def until(self, condition):
        return until(lambda: condition() or self._is_gone())

    def _is_gone(self):
        assert self.process.poll() is None, self.log()

    def publish(self, topic, message, data=None):
        kind = qi_type(message)
        if topic not in self._writers:
            self._writers[topic] = node().writer(topic, kind)
            self.until(self._writers[topic].get_matched_subscriptions)
            for reader in self._readers.values():
                self.until(reader.get_matched_publications)
            time.sleep(0.1)  # The bridge has to learn of the writer too, and DDS does not tell when.
        sample = kind.__new__(kind)
        sample.serialize = lambda **_: data or encode(message)
        self._writers[topic].write(sample)

    def set_task(self, text):
        self.publish("/qi/task", ros("std_msgs/String", data=text))
        self.until(lambda: self.log().rpartition("The task is now ")[2].startswith(repr(text)))

    def trajectories(self, topic):
        return [each for each in self._readers[topic].take(100) if each.sample_info.valid_data]


def bridge_command(config, folder, program=BRIDGE):
    node()
    (folder / "ros.toml").write_text(tomlkit.dumps(config))
    return [sys.executable, "-m", *program, folder / "ros.toml"]


@contextmanager
def bridged_robot(config, folder, program=BRIDGE, **variables):
    command, log = bridge_command(config, folder, program), folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | ENVIRONMENT | variables, stderr=file) as process,
    ):
        robot = Robot(config["trajectories"], process, log)
        try:
            yield robot
        finally:
            process.terminate()
            vars(robot).clear()  # Its endpoints must not meet the next bridge.
