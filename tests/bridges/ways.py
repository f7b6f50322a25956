"""The C++ client and the ROS 2 bridge, each as a function from an observation to actions and seconds."""

import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qi_server.client import connect
from tests.bridges.cpp_driver import driver
from tests.bridges.ros_robot import bridged_robot, image, joint_state


@contextmanager
def cpp_way(url, flavor="address"):
    """Timings need the flavor `release`."""
    with driver(flavor) as cpp:
        cpp.aim(url)
        shape = cpp.client()[:2]

        def ask(observation):
            cpp.see(observation)
            actions, seconds = cpp.infer()
            return np.reshape(actions, shape), seconds

        yield ask


@contextmanager
def ros_way(url, rate_hz=500, **bridge):
    """The time includes two waits for a tick."""
    with connect(url) as client:
        metadata = client.metadata
    inputs, names = metadata["inputs"], metadata["action_names"]
    cameras = {key: f"/camera_{n}" for n, key in enumerate(inputs) if len(inputs[key]["shape"]) == 3}
    config = {
        "version": 1,
        "url": url,
        "rate_hz": rate_hz,
        "images": cameras,
        "trajectories": {"/arm": names},
        "joints": {name: {"scale": 1} for name in metadata["state_names"] + names},
        "reliable_sensors": True,
        "max_sensor_age_s": 60,
        "pacing": {"max_age_s": 60, "max_late_s": 60},
    }
    with TemporaryDirectory() as folder, bridged_robot(config, Path(folder), **bridge) as robot:

        def ask(observation):
            robot.set_task(observation["prompt"])
            state = np.concatenate([observation[key] for key in inputs if key not in cameras])
            stamp = time.time()
            readings = {topic: image(observation[key], stamp) for key, topic in cameras.items()}
            readings["/joint_states"] = joint_state(
                dict(zip(metadata["state_names"], state, strict=True)), stamp
            )
            sent = time.time_ns()
            for topic, message in readings.items():
                robot.publish(topic, message)
            (trajectory,) = robot.until(lambda: robot.trajectories("/arm"))
            time.sleep(trajectory.times[-1] + 0.1)  # So that the next chunk has none to continue.
            return trajectory.positions, (trajectory.sample_info.source_timestamp - sent) / 1e9

        yield ask
