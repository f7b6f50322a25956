"""LeRobot's own async client, with a robot that shows it whatever a test wants."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from itertools import count
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from tests.transports.ways import is_frame, short

# Importing it makes a folder of logs, and replaces the log's handlers.
with TemporaryDirectory() as folder, chdir(folder), patch("lerobot.utils.utils.init_logging"):
    from lerobot.async_inference import robot_client
    from lerobot.async_inference.configs import RobotClientConfig
    from lerobot.async_inference.helpers import TimedObservation
    from lerobot.transport.services_pb2 import Empty


class Robot:
    def __init__(self, observation):
        self.see(observation)
        self.observation_features = {k: v.shape if is_frame(v) else float for k, v in self.seen.items()}
        self.action_features = [name for name, kind in self.observation_features.items() if kind is float]
        self.played = []

    def see(self, observation):
        state = np.concatenate([value for value in observation.values() if np.ndim(value) == 1])
        self.seen = {f"joint{index}.pos": value for index, value in enumerate(state.tolist())}
        self.seen |= {short(key): value for key, value in observation.items() if is_frame(value)}

    def get_observation(self):
        return dict(self.seen)

    def send_action(self, action):
        self.played.append(list(action.values()))

    def connect(self):
        pass

    disconnect = connect


@contextmanager
def lerobot_client(address, robot, policy_type="pi05", actions_per_chunk=1000, **config):
    config = RobotClientConfig(
        policy_type, "/no/such/path", None, actions_per_chunk, server_address=address, **config
    )
    with patch.object(robot_client, "make_robot_from_config", lambda _: robot):
        client = robot_client.RobotClient(config)
    try:
        yield client
    finally:
        client.stop()


@contextmanager
def lerobot_way(address, first, family="pi05"):
    """`first` is an observation of the robot's shapes."""

    def receive():
        return pickle.loads(client.stub.GetActions(Empty()).data), time.perf_counter()

    def ask(observation):
        robot.see(observation)
        seen = robot.get_observation() | {"task": observation["prompt"]}
        waiting = receiver.submit(receive)
        time.sleep(0.002)  # The client's own thread for this is waiting long before an observation is made.
        sent = time.perf_counter()
        assert client.send_observation(TimedObservation(0.0, next(steps), seen))
        actions, received = waiting.result()
        return np.array([action.get_action().numpy() for action in actions]), received - sent

    robot, steps = Robot(first), count()
    with lerobot_client(address, robot, family) as client, ThreadPoolExecutor(1) as receiver:
        assert client.start()
        yield ask
