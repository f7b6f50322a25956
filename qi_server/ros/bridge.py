"""Ticks a `Controller` in step with the robot's trajectory controllers, and publishes each new plan."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cyclonedds.internal import InvalidSample
from cyclonedds.util import duration

from qi_models.errors import RequestError
from qi_server.client import Controller, Refused
from qi_server.client.planner import Action
from qi_server.ros.config import Config
from qi_server.ros.joints import match_joints
from qi_server.ros.messages import CompressedImage, Image, JointState, JointTrajectory, String
from qi_server.ros.node import Node
from qi_server.ros.sensors import FRAMES_KEPT, STATES_KEPT, Sensors

log = logging.getLogger(__name__)

WARN_SECONDS = 2


class Bridge:
    def __init__(self, config: Config, controller: Controller) -> None:
        state, groups = match_joints(config, controller.metadata)
        self._controller, self._rate_hz, self._max_late_s = (
            controller,
            config.rate_hz,
            config.pacing.max_late_s,
        )
        self._sensors = sensors = Sensors(config, controller.metadata["inputs"], state)
        self._node = node = Node()
        self._writers = [(node.writer(topic, JointTrajectory), group) for topic, group in groups.items()]
        self._inputs: dict[str, tuple[Any, Callable[[Any, float], None]]] = {}
        for key, topic in config.cameras.items():
            kind = Image if key in config.images else CompressedImage
            reader = node.reader(topic, kind, FRAMES_KEPT, config.reliable_sensors)
            self._inputs[topic] = reader, partial(sensors.add_frame, key)
        reader = node.reader(config.joint_states, JointState, STATES_KEPT, config.reliable_sensors)
        self._inputs[config.joint_states] = reader, sensors.add_joints
        self._tasks = node.reader(config.task, String, 1)
        self._task, self._chunks, self._plan_start = "", 0, 0.0
        self._plan: Sequence[Action] = ()
        self._warned: dict[str, float] = {}

    def run(self, stop: threading.Event) -> None:
        due = time.monotonic()
        try:
            while not stop.wait(due - time.monotonic()):
                if (late := time.monotonic() - due) > self._max_late_s:
                    self._warn("The bridge fell behind its ticks", "the robot holds for a new plan")
                    self._hold(time.time())
                    due, late = time.monotonic(), 0
                self._tick(time.time() - late)
                due += 1 / self._rate_hz
        finally:
            self._hold(time.time())
            for writer, _ in self._writers:
                writer.wait_for_acks(duration(seconds=1))

    def _tick(self, start: float) -> None:
        self._read_sensors()
        self._read_task(start)
        if not self._task:
            return
        try:
            action = self._controller.next_action(self._observe)
        except Refused as error:
            self._warn("The server refused an observation", error)
            # The robot plays this tick all the same. A server that has changed is refused again.
            action = self._controller.next_action(lambda: None)
        if action is not None and (chunks := self._controller.chunks) != self._chunks:
            self._chunks = chunks
            self._publish([action, *self._controller.upcoming()], start)

    def _read_sensors(self) -> None:
        for topic, (reader, add) in self._inputs.items():
            for message in self._take(reader):
                try:
                    add(message, time.time())
                except RequestError as error:
                    self._warn(f"A message on {topic} was refused", error)

    def _read_task(self, start: float) -> None:
        for message in self._take(self._tasks):
            if (task := message.data.strip()) != self._task:
                log.info("The task is now %.200r", task)
                self._task = task
                self._hold(start)

    def _take(self, reader: Any) -> list[Any]:
        try:
            return [message for message in reader.take(STATES_KEPT) if not isinstance(message, InvalidSample)]
        except UnicodeError:
            topic = reader.topic.name.removeprefix("rt")
            self._warn(f"A message on {topic} was refused", "its text is not UTF-8")
            # It may have been a new task, so the old one cannot go on.
            return [String("")] if reader is self._tasks else []

    def _observe(self) -> dict[str, Any] | None:
        try:
            observation = self._sensors.observe(time.time())
        except RequestError as error:
            self._warn("No observation can be made", error)
            return None
        return observation and observation | {"prompt": self._task}

    def _hold(self, start: float) -> None:
        """Cuts the plan short. An empty trajectory would be rejected, so it ends with this tick's action."""
        tick = max(0, round((start - self._plan_start) * self._rate_hz))
        if tick < len(self._plan):
            self._publish([self._plan[tick]], start)
        self._controller.reset()

    def _publish(self, actions: Sequence[Action], start: float) -> None:
        self._plan, self._plan_start = actions, start
        for writer, group in self._writers:
            writer.write(group.trajectory(actions, start, self._rate_hz))

    def _warn(self, what: str, why: object) -> None:
        if (now := time.monotonic()) >= self._warned.get(what, 0):
            self._warned[what] = now + WARN_SECONDS
            log.warning("%s: %s", what, why)
