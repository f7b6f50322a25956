"""The bridge's TOML file. See docs/ros.md."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, model_validator

from qi_models.files import read_toml, validate
from qi_models.robot import Count, Name, Names, Number, Positive, Table
from qi_server.client import planner

TopicName = Annotated[str, Field(pattern=r"^(/[A-Za-z_][A-Za-z0-9_]*)+$", max_length=240)]
Quantity = Literal["position", "velocity"]


class Joint(Table):
    """ROS's value is `scale` times the server's, plus `offset` if it is a position."""

    name: Name | None = None
    scale: Number | None = None
    offset: Number = 0
    state: Quantity | None = None
    action: Quantity | None = None


class Pacing(Table):
    """Those that are given go to `Controller`."""

    chunking: bool | None = None
    replan_ticks: Count | None = None
    fade_ticks: Count | None = None
    max_age_s: Positive | None = None
    max_late_s: Positive = planner.Pacing.max_late_s


class Config(Table):
    version: Literal[1]
    url: str = "ws://127.0.0.1:8000"
    ca_file: Path | None = None
    rate_hz: Annotated[Positive, Field(ge=1, le=1000)]
    task: TopicName = "/qi/task"
    joint_states: TopicName = "/joint_states"
    images: dict[Name, TopicName] = Field(default={})
    compressed_images: dict[Name, TopicName] = Field(default={})
    trajectories: dict[TopicName, Annotated[Names, Field(min_length=1)]]
    joints: dict[Name, Joint] = Field(default={})
    reliable_sensors: bool = False
    max_sensor_age_s: Positive = 0.2
    max_skew_s: Positive = 0.05
    pacing: Pacing = Pacing()

    @property
    def cameras(self) -> dict[str, str]:
        return self.images | self.compressed_images

    @model_validator(mode="after")
    def _check_repeats(self) -> "Config":
        for names in (
            [*self.images, *self.compressed_images],
            [self.task, self.joint_states, *self.cameras.values(), *self.trajectories],
        ):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"{repeated[0]!r} is there twice")
        return self


def read_config(path: Path) -> Config:
    return validate(read_toml(path), Config, str(path))
