"""The floor under `qi ros`: it ticks, takes the messages unread, waits, and publishes a plan made beforehand.

python -m scripts.bare_bridge SECONDS HORIZON ros.toml
"""

import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from qi_server.ros.config import read_config
from qi_server.ros.messages import Image, JointState, JointTrajectory, String, trajectory
from qi_server.ros.node import Node


def main(seconds, horizon, config):
    node, ((topic, names),) = Node(), config.trajectories.items()
    Image.deserialize = JointState.deserialize = lambda _: SimpleNamespace()
    kinds = dict.fromkeys(config.images.values(), Image) | {config.joint_states: JointState}
    sensors = [node.reader(name, kind, 1) for name, kind in kinds.items()]
    tasks, writer = node.reader(config.task, String, 1), node.writer(topic, JointTrajectory)
    plan = trajectory(0, names, "positions", np.zeros((horizon, len(names))), config.rate_hz)
    due, ready, taken = time.monotonic(), None, 0
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # Killed, it would stay in DDS's lists for seconds.
    while not stop.wait((due := due + 1 / config.rate_hz) - time.monotonic()):
        for task in tasks.take(1):
            print(f"The task is now {getattr(task, 'data', '')!r}", file=sys.stderr, flush=True)
        if (taken := taken + sum(len(sensor.take(1)) for sensor in sensors)) == len(sensors):
            ready, taken = time.monotonic() + seconds, 0
        if ready and time.monotonic() >= ready:
            writer.write(plan)
            ready = None


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), read_config(Path(sys.argv[3])))
