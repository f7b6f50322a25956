"""Where a model's inputs are found in an observation, and what is published about its joints."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from qi_models.errors import LoadError
from qi_models.interface import Camera, Signature
from qi_models.robot import Robot, is_file

Joint = tuple[str, str | None]
"""Its name or else its index, and its unit where a robot's file gives one."""


@dataclass(frozen=True)
class Layout:
    """The keys of a nested map are written with a slash: `images/cam_high`."""

    cameras: tuple[Camera, ...]
    state: dict[tuple[str, ...], int]
    """The keys that each part may arrive under, and its length."""
    spare_cameras: tuple[str, ...] = ()
    """Those that the robot has and the model does not read."""
    metadata: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, list[float]] = field(default_factory=dict)
    """Any of low, high and step, for each action; infinite where it is free."""


def find_layout(signature: Signature) -> Layout:
    robot, metadata = signature.robot, _describe_joints(signature)
    if not robot:
        return Layout(signature.cameras, {signature.state_names: signature.state_dim}, metadata=metadata)
    _check_joints(robot, signature)
    cameras = _match_cameras(robot, signature.cameras)
    spare = tuple(key for key in robot.cameras if all(camera.names != (key,) for camera in cameras))
    # In a user's file this is more likely a misspelling, which would hide a camera from the model.
    if is_file(robot.name) and (lost := [key for key in spare if robot.cameras[key]]):
        known = ", ".join(camera.names[0] for camera in signature.cameras)
        raise LoadError(
            f"{robot.name}: the camera {lost[0]} goes to none of the model's ({known}); "
            "give it [] if the model is not meant to see it"
        )
    joints = [robot.joint(name) for name in robot.actions.names]
    limits = {kind: [getattr(joint, kind) for joint in joints] for kind in ("low", "high", "step")}
    return Layout(
        cameras,
        {(key,): len(names) for key, names in robot.state.items()},
        spare,
        robot.metadata | metadata,
        {kind: values for kind, values in limits.items() if any(map(math.isfinite, values))},
    )


def describe_state(signature: Signature) -> list[Joint]:
    names = signature.robot.state_names if signature.robot else ()
    return _joints(signature.robot, names or range(signature.state_dim))


def describe_actions(signature: Signature) -> list[Joint]:
    names = signature.robot.actions.names if signature.robot else signature.action_names
    return _joints(signature.robot, names or range(signature.action_dim))


def _joints(robot: Robot | None, names: Iterable[object]) -> list[Joint]:
    return [(name, robot.joint(name).unit if robot else None) for name in map(str, names)]


def _check_joints(robot: Robot, signature: Signature) -> None:
    actions = robot.actions.names
    if (len(robot.state_names), len(actions)) != (signature.state_dim, signature.action_dim):
        raise LoadError(
            f"--preset {robot.name} has {len(robot.state_names)} state values and {len(actions)} actions; "
            f"the checkpoint has {signature.state_dim} and {signature.action_dim}"
        )
    if set(actions) == set(signature.action_names) and actions != signature.action_names:
        order = ", ".join(signature.action_names)
        raise LoadError(f"--preset {robot.name}: the checkpoint has these actions in another order: {order}")


def _match_cameras(robot: Robot, cameras: tuple[Camera, ...]) -> tuple[Camera, ...]:
    keys = [robot.key_of(camera.names[0]) for camera in cameras]
    for camera, key in zip(cameras, keys, strict=True):
        if not key and camera.presence == "required":
            raise LoadError(f"--preset {robot.name} has no camera for {camera.names[0]}")
        if key and keys.count(key) > 1:
            raise LoadError(f"--preset {robot.name}: {key} goes to several of the model's cameras")
    return tuple(replace(c, names=(key,)) if key else c for c, key in zip(cameras, keys, strict=True))


def _describe_joints(signature: Signature) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "state_range": [list(ends) for ends in signature.state_range],
        "action_names": list(signature.action_names),
    }
    if robot := signature.robot:
        facts["action_space"] = robot.actions.space
        for kind, names in (("state", robot.state_names), ("action", robot.actions.names)):
            facts |= {f"{kind}_names": list(names), f"{kind}_units": [robot.joint(n).unit for n in names]}
    return {key: value for key, value in facts.items() if value}
