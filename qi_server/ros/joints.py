"""Matching the server's joints to ROS's: by name, and in ROS's units."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qi_models.errors import LoadError
from qi_server.client.planner import Action
from qi_server.ros.config import Config, Joint, Quantity
from qi_server.ros.messages import trajectory

SPACES: dict[str, Quantity] = {"joint_position": "position", "joint_velocity": "velocity"}
SCALES = {"rad": 1.0, "deg": math.pi / 180, "m": 1.0, "mm": 1e-3}


class Match(NamedTuple):
    name: str
    """ROS's."""
    quantity: Quantity
    scale: float
    offset: float


class Group(NamedTuple):
    """The joints of one trajectory controller, by their place in an action."""

    joints: dict[int, Match]
    quantity: Quantity

    def trajectory(self, actions: Sequence[Action], start: float, rate_hz: float) -> Any:
        """Each action is to be reached when its tick ends. Velocities end in zeros, to stop the robot."""
        names, _, scales, offsets = zip(*self.joints.values(), strict=True)
        rows = np.array(actions)[:, list(self.joints)] * np.array(scales, float) + offsets
        if self.quantity == "position":
            return trajectory(start, list(names), "positions", rows, rate_hz)
        return trajectory(start, list(names), "velocities", np.vstack([rows, np.zeros(len(names))]), rate_hz)


def match_joints(config: Config, metadata: Mapping[str, Any]) -> tuple[list[Match], dict[str, Group]]:
    """The state's values in order, and the group of each trajectory topic."""
    if (space := metadata.get("action_space")) not in SPACES:
        raise LoadError(
            f"the server's actions are {space or 'of no declared space'}, and a JointTrajectory holds joint "
            "positions or velocities; the robot's file declares them as actions.space"
        )
    state_units, action_units = (
        dict(zip(metadata[f"{kind}_names"], metadata[f"{kind}_units"], strict=True))
        for kind in ("state", "action")
    )
    if unknown := [name for name in config.joints if name not in state_units | action_units]:
        raise LoadError(
            f"joints.{unknown[0]}: the server's joints are {', '.join(state_units | action_units)}"
        )
    state = [
        _match(config, name, unit, "state", _state_quantity(unit, name in action_units))
        for name, unit in state_units.items()
    ]
    if len({joint[:2] for joint in state}) < len(state):
        raise LoadError("joints: two values of the state would be read from the same value of ROS's")
    actions = [
        _match(config, name, unit, "action", _action_quantity(unit, SPACES[space]))
        for name, unit in action_units.items()
    ]
    return state, _group(config, actions)


def _is_speed(unit: str | None) -> bool:
    return bool(unit and unit.endswith("/s"))


def _state_quantity(unit: str | None, is_action: bool) -> Quantity | None:
    """A name has one unit, so a speed may be the action's alone."""
    if _is_speed(unit):
        return None if is_action else "velocity"
    return "position"


def _action_quantity(unit: str | None, space: Quantity) -> Quantity | None:
    """A gripper's fraction among velocities is usually a position."""
    is_doubtful = _is_speed(unit) if space == "position" else not _scale(unit)
    return None if is_doubtful else space


def _scale(unit: str | None) -> float | None:
    return SCALES.get((unit or "").removesuffix("/s"))


def _match(config: Config, name: str, unit: str | None, role: str, evident: Quantity | None) -> Match:
    joint, told = config.joints.get(name, Joint()), f"the server's unit is {unit or 'not declared'}"
    if not (scale := _scale(unit) if joint.scale is None else joint.scale):
        raise LoadError(f"joints.{name}.scale: {told}; give the radians or metres of one of them")
    if not (quantity := getattr(joint, role) or evident):
        raise LoadError(f"joints.{name}.{role}: {told}; say whether it is a position or a velocity")
    return Match(joint.name or name, quantity, scale, joint.offset if quantity == "position" else 0)


def _group(config: Config, actions: list[Match]) -> dict[str, Group]:
    names = [joint.name for joint in actions]
    listed = [name for members in config.trajectories.values() for name in members]
    if sorted(listed) != sorted(names) or len({*names}) < len(names):
        raise LoadError(f"trajectories: they list {', '.join(listed)}; expected once each {', '.join(names)}")
    groups = {}
    for topic, members in config.trajectories.items():
        joints = {place: actions[place] for place in map(names.index, members)}
        quantity, *others = {joint.quantity for joint in joints.values()}
        if others:
            raise LoadError(f"trajectories: {topic} would hold both positions and velocities")
        groups[topic] = Group(joints, quantity)
    return groups
