"""One robot of a checkpoint: its named groups of state and actions, and their units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qi_models.errors import LoadError
from qi_models.groot.config import ActionConfig, Bounds, Modalities, Scaling, Statistics
from qi_models.interface import Floats, Ranges
from qi_models.normalize import check_statistics

POSE = 9
"""A position, and the first two rows of a rotation."""


class Range(NamedTuple):
    """What the model sees as [-1, 1]. Both are [values], or [time steps, values]."""

    low: Floats
    high: Floats

    def checked(self, name: str) -> "Range":
        if self.low.shape != self.high.shape or self.low.ndim not in (1, 2):
            raise LoadError(
                f"the statistics of {name} have shapes {list(self.low.shape)} and {list(self.high.shape)}"
            )
        check_statistics(name, self.low.ravel(), self.high.ravel(), is_range=True)
        return self

    def rows(self, count: int, name: str) -> "Range":
        if self.low.ndim == 2 and len(self.low) < count:
            raise LoadError(f"the statistics of {name} are for {len(self.low)} time steps, not {count}")
        shape = (count, self.low.shape[-1])
        return Range(*(np.broadcast_to(np.atleast_2d(end)[:count], shape) for end in self))

    @property
    def usual(self) -> Ranges:
        low, high = np.atleast_2d(*self)
        return tuple(zip(low.min(0).tolist(), high.max(0).tolist(), strict=True))

    def normalize(self, values: Floats) -> Floats:
        """A value that never moved in training is 0."""
        low, high = (end[: len(values)] for end in self)
        return np.where(high > low, 2 * (values - low) / np.where(high > low, high - low, 1) - 1, 0)

    def restore(self, values: Floats) -> Floats:
        return (values + 1) * 0.5 * (self.high - self.low) + self.low


class Relative(NamedTuple):
    actions: slice
    state: slice
    is_pose: bool = False


@dataclass(frozen=True)
class Embodiment:
    tag: str
    index: int
    state: Range
    actions: Range
    """For each row of a chunk."""
    relative: tuple[Relative, ...] = ()
    state_groups: Mapping[str, int] = field(default_factory=dict)
    action_groups: Mapping[str, int] = field(default_factory=dict)
    clips_state: bool = True
    clips_actions: bool = True
    gripper: int | None = None
    """LIBERO's, which the data has from 0, closed, to 1, and which the simulator takes as 1 or -1."""

    def encode_state(self, state: Floats) -> Floats:
        normalized = self.state.normalize(state.astype(np.float32))
        return normalized.clip(-1, 1) if self.clips_state else normalized

    def to_robot(self, output: Floats, state: Floats) -> Floats:
        output = output[: len(self.actions.low), : self.actions.low.shape[1]].astype(np.float64)
        actions = self.actions.restore(output.clip(-1, 1) if self.clips_actions else output)
        for columns, anchor, is_pose in self.relative:
            offsets, origin = actions[:, columns], state[anchor]
            actions[:, columns] = _flat(_matrix(origin) @ _matrix(offsets)) if is_pose else offsets + origin
        if self.gripper is not None:
            actions[:, self.gripper] = 1 - 2 * actions[:, self.gripper]
        return actions

    def from_robot(self, actions: Floats, state: Floats) -> Floats:
        """The inverse of `to_robot`, for a chunk's first rows."""
        actions = actions.astype(np.float64)
        if self.gripper is not None:
            actions[:, self.gripper] = (1 - actions[:, self.gripper]) / 2
        for columns, anchor, is_pose in self.relative:
            targets, origin = actions[:, columns], state[anchor]
            actions[:, columns] = (
                _flat(_inverse(_matrix(origin)) @ _matrix(targets)) if is_pose else targets - origin
            )
        normalized = self.actions.normalize(actions)
        return normalized.clip(-1, 1) if self.clips_actions else normalized


def read_groups(
    tag: str, index: int, modalities: Modalities, statistics: Statistics, scaling: Scaling, horizon: int
) -> Embodiment:
    """As NVIDIA's files describe it. Its chunks have at most `horizon` rows."""

    def bounds(kind: str, key: str, percentiles: bool) -> Range:
        found, name = getattr(statistics, kind).get(key, Bounds()), f"{tag}'s {kind} {key!r}"
        ends = (found.q01, found.q99) if percentiles else (found.min, found.max)
        try:
            if None not in ends:
                return Range(*(np.array(end, np.float32) for end in ends)).checked(name)
        except ValueError:
            raise LoadError(f"the statistics of {name} have rows of different lengths") from None
        raise LoadError(f"the statistics of {name} lack {'q01 and q99' if percentiles else 'min and max'}")

    keys, ticks = modalities.action.modality_keys, modalities.action.delta_indices
    configs = modalities.action.action_configs or [ActionConfig()] * len(keys)
    if ticks != list(range(len(ticks))) or modalities.state.delta_indices != [0] or len(configs) != len(keys):
        raise LoadError(
            f"{tag}: expected the present state, actions from now on, and a config for each group"
        )
    offsets = {
        key: config
        for key, config in zip(keys, configs, strict=True)
        if scaling.use_relative_action and config.rep == "relative"
    }
    state = {
        key: bounds("state", key, scaling.use_percentiles).rows(1, key)
        for key in modalities.state.modality_keys
    }
    actions = {
        key: (
            bounds("relative_action", key, False)
            if key in offsets
            else bounds("action", key, scaling.use_percentiles)
        ).rows(min(horizon, len(ticks)), key)
        for key in keys
    }
    state_groups, action_groups = (
        {key: r.low.shape[1] for key, r in part.items()} for part in (state, actions)
    )

    relative = []
    for key, config in offsets.items():
        anchor, is_pose = config.state_key or key, config.type == "eef"
        if state_groups.get(anchor) != action_groups[key]:
            raise LoadError(f"{tag}: the relative actions {key!r} need a state {anchor!r} of their size")
        if is_pose and (config.format, action_groups[key]) != ("xyz_rot6d", POSE):
            raise LoadError(f"{tag}: the relative pose {key!r} is {config.format}; Qi reads only xyz_rot6d")
        relative.append(Relative(columns(action_groups, key), columns(state_groups, anchor), is_pose))
    low, high = _joined(list(state.values()))
    whole = Range(low[0], high[0]), _joined(list(actions.values()))
    return Embodiment(tag, index, *whole, tuple(relative), state_groups, action_groups)


def columns(groups: Mapping[str, int], key: str) -> slice:
    end = dict(zip(groups, accumulate(groups.values()), strict=True))[key]
    return slice(end - groups[key], end)


def _joined(ranges: Sequence[Range]) -> Range:
    return Range(*(np.concatenate(ends, 1) for ends in zip(*ranges, strict=True)))


def _matrix(poses: Floats) -> Floats:
    """[..., POSE] to homogeneous transforms, with the rotation made orthonormal."""
    position, first, second = np.split(poses.astype(np.float64), 3, -1)
    first = first / np.linalg.norm(first, axis=-1, keepdims=True)
    second = second - (first * second).sum(-1, keepdims=True) * first
    second /= np.linalg.norm(second, axis=-1, keepdims=True)
    matrix = np.tile(np.eye(4), (*poses.shape[:-1], 1, 1))
    matrix[..., :3, :3], matrix[..., :3, 3] = np.stack([first, second, np.cross(first, second)], -2), position
    return matrix


def _inverse(matrix: Floats) -> Floats:
    inverse = np.eye(4)
    inverse[:3, :3], inverse[:3, 3] = matrix[:3, :3].T, -matrix[:3, :3].T @ matrix[:3, 3]
    return inverse


def _flat(matrices: Floats) -> Floats:
    return np.concatenate([matrices[:, :3, 3], matrices[:, 0, :3], matrices[:, 1, :3]], 1)
