"""Bounds on each joint's range, and on its step from one action to the next."""

import numpy as np

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Floats, Signature
from qi_server.motion import Motion
from qi_server.robots import Layout
from qi_server.settings import PolicySettings

KINDS = {
    "action_min": ("low", -np.inf, np.maximum),
    "action_max": ("high", np.inf, np.minimum),
    "action_step": ("step", np.inf, np.minimum),
}
"""For each setting: its name in a robot's file, the value that limits nothing, and the tighter of two."""


class Limits:
    def __init__(self, settings: PolicySettings, signature: Signature, layout: Layout) -> None:
        joints, bounds = signature.action_dim, []
        self.metadata: dict[str, list[float]] = {}
        for name, (robots_name, free, tighter) in KINDS.items():
            bound = np.full(joints, free)
            for given in (getattr(settings, name), layout.limits.get(robots_name)):
                if given is None:
                    continue
                if len(given) != joints:
                    raise LoadError(f"{name} has {len(given)} values, and the model's actions have {joints}")
                bound = tighter(bound, given)
                self.metadata[name] = bound.tolist()
            bounds.append(bound)
        self._min, self._max, self._step = bounds
        if not (valid := (self._min <= self._max) & (self._min < np.inf) & (self._max > -np.inf)).all():
            raise LoadError(f"action_min and action_max leave joint {valid.argmin()} no value")
        self.allowed_action = np.zeros(joints).clip(self._min, self._max)
        robot = signature.robot
        is_pose = (
            robot and robot.actions.space == "joint_position" and robot.actions.names == robot.state_names
        )
        self._from_state = is_pose if settings.step_from_state is None else settings.step_from_state
        if settings.step_from_state and not (
            "action_step" in self.metadata and signature.state_dim == joints
        ):
            raise LoadError(
                "step_from_state needs action_step, and a state that lists the same joints as an action; "
                f"the model has {signature.state_dim} state values and {joints} actions"
            )

    def apply(self, actions: Floats, state: Floats, motion: Motion) -> tuple[Floats, dict[str, int]]:
        """Takes finite actions. Also returns how many values each kind of limit changed."""
        if not self.metadata:
            return actions, {}
        limits_steps = "action_step" in self.metadata
        if limits_steps and (prefix := motion.prefix):
            # These rows are played from the old chunk, so the step that counts is the one from the last.
            actions = np.concatenate([prefix.actions[: prefix.delay], actions[prefix.delay :]])
        ranged = actions.clip(self._min, self._max)
        stepped = self._limit_steps(ranged, self._start(ranged, state, motion)) if limits_steps else ranged
        return stepped, {"range": int((ranged != actions).sum()), "step": int((stepped != ranged).sum())}

    def _start(self, actions: Floats, state: Floats, motion: Motion) -> Floats:
        """What the first action steps from."""
        if motion.last_action is not None:
            name, start = "last_action", motion.last_action
        elif self._from_state and not (motion.prefix and motion.prefix.delay):
            name, start = "the state", state
        else:
            return actions[0]
        if (beyond := np.abs(start - start.clip(self._min, self._max)) > self._step).any():
            joint = beyond.argmax()
            raise RequestError(
                f"{name}: joint {joint} is at {start[joint]:g}, more than one step outside its range "
                f"of {self._min[joint]:g} to {self._max[joint]:g}"
            )
        return start

    def _limit_steps(self, actions: Floats, start: Floats) -> Floats:
        path = np.concatenate([start[None], actions])
        too_far = (np.abs(path[1:] - path[:-1]) > self._step).any(1)
        if too_far.any():
            for before, row in zip(path[too_far.argmax() :], path[too_far.argmax() + 1 :], strict=False):
                np.minimum(np.maximum(row, before - self._step), before + self._step, out=row)
        return path[1:]
