"""The keys under which a robot's controller sends its observations."""

from dataclasses import dataclass, field
from typing import Any

from qi_models.errors import LoadError
from qi_models.interface import Camera, Signature


@dataclass(frozen=True)
class Robot:
    """The keys of a nested map are written with a slash: `images/cam_high`."""

    cameras: dict[str, tuple[str, ...]]
    """For each key, the names by which checkpoints know that camera."""
    state: dict[str, int]
    action_dim: int
    metadata: dict[str, Any] = field(default_factory=dict)


BASE, LEFT_WRIST, RIGHT_WRIST = "base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"
TWO_ARM_CAMERAS = {
    "images/cam_high": (BASE, "cam_high"),
    "images/cam_left_wrist": (LEFT_WRIST, "cam_left_wrist"),
    "images/cam_right_wrist": (RIGHT_WRIST, "cam_right_wrist"),
    "images/cam_low": ("cam_low",),
}
ROBOTS = {
    "libero": Robot(
        {
            "observation/image": (BASE, "image"),
            "observation/wrist_image": (LEFT_WRIST, "wrist_image", "image2"),
        },
        {"observation/state": 8},
        action_dim=7,
    ),
    "droid": Robot(
        {
            "observation/exterior_image_1_left": (BASE, "exterior_image_1_left", "exterior_1_left"),
            "observation/wrist_image_left": (LEFT_WRIST, "wrist_image_left", "wrist_left"),
        },
        {"observation/joint_position": 7, "observation/gripper_position": 1},
        action_dim=8,
    ),
    "aloha": Robot(
        TWO_ARM_CAMERAS, {"state": 14}, action_dim=14, metadata={"reset_pose": [0, -1.5, 1.5, 0, 0, 0]}
    ),
    "unitree_g1": Robot(TWO_ARM_CAMERAS, {"state": 16}, action_dim=16),
}


@dataclass(frozen=True)
class Layout:
    """Where a model's inputs are found in an observation."""

    cameras: tuple[Camera, ...]
    state: dict[tuple[str, ...], int]
    """The keys that each part may arrive under, and its length."""
    spare_cameras: tuple[str, ...] = ()
    """Those that the robot has and the model does not read."""
    metadata: dict[str, Any] = field(default_factory=dict)


def find_layout(signature: Signature) -> Layout:
    if not signature.robot:
        return Layout(signature.cameras, {signature.state_names: signature.state_dim})
    if signature.robot not in ROBOTS:
        raise LoadError(
            f"--preset {signature.robot}: this checkpoint takes a robot's name: {', '.join(ROBOTS)}"
        )
    robot = ROBOTS[signature.robot]
    if (sum(robot.state.values()), robot.action_dim) != (signature.state_dim, signature.action_dim):
        raise LoadError(
            f"--preset {signature.robot} has {sum(robot.state.values())} state values and {robot.action_dim} actions; "
            f"the checkpoint has {signature.state_dim} and {signature.action_dim}"
        )
    spare, cameras = dict(robot.cameras), []
    for camera in signature.cameras:
        name = camera.names[0].rpartition(".")[2]
        key = next((key for key, names in spare.items() if name in names), None)
        if key:
            del spare[key]
        elif camera.presence == "required":
            raise LoadError(
                f"--preset {signature.robot} has no camera for {camera.names[0]}; serve without a preset"
            )
        cameras.append(Camera((key,), camera.size, camera.presence) if key else camera)
    return Layout(
        tuple(cameras), {(key,): size for key, size in robot.state.items()}, tuple(spare), robot.metadata
    )
