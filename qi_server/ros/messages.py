"""ROS 2's messages, as DDS knows them."""

import struct
from typing import Any

import numpy as np
from cyclonedds.idl import make_idl_struct
from cyclonedds.idl.types import float64, int32, sequence, uint8, uint32
from numpy.typing import NDArray

TYPE_HASHES = {
    "Image": "d31d41a9a4c4bc8eae9be757b0beed306564f7526c88ea6a4588fb9582527d47",
    "CompressedImage": "15640771531571185e2efc8a100baf923961a4d15d5569652e6cb6691e8e371a",
    "JointState": "a13ee3a330e346c9d87b5aa18d24e11690752bd33a0350f11c5882bc9179260e",
    "String": "df668c740482bbd48fb39d76a70dfd4bd59db1288021743503259e948f6b1a18",
    "JointTrajectory": "179b33eba59d676f6d967ac71fe35e7ca2f64b2f3928f4a018cec115e213796e",
}
"""Of REP 2011. From Iron on, a node warns of an endpoint that has none."""

POINT_LISTS = ("positions", "velocities", "accelerations", "effort")
CDR_HEADER_BYTES = 4
"""A number is aligned to its size, counting from after these."""

_sequence: Any = sequence
_OCTETS, _NUMBERS, _NAMES = _sequence[uint8], _sequence[float64], _sequence[str]


def _message(package: str, kind: str, /, **fields: Any) -> Any:
    typename = f"{package}::msg::dds_::{kind}_"
    message: Any = make_idl_struct(kind, typename, fields)
    if fields.get("data") is _OCTETS:
        # cyclonedds would make a list of a frame's bytes. It reads `bytes` at once, but cannot announce them.
        message.deserialize = make_idl_struct(kind, typename, fields | {"data": bytes}).deserialize
    return message


Time = _message("builtin_interfaces", "Time", sec=int32, nanosec=uint32)
Duration = _message("builtin_interfaces", "Duration", sec=int32, nanosec=uint32)
Header = _message("std_msgs", "Header", stamp=Time, frame_id=str)
String = _message("std_msgs", "String", data=str)
Image = _message(
    "sensor_msgs",
    "Image",
    header=Header,
    height=uint32,
    width=uint32,
    encoding=str,
    is_bigendian=uint8,
    step=uint32,
    data=_OCTETS,
)
CompressedImage = _message("sensor_msgs", "CompressedImage", header=Header, format=str, data=_OCTETS)
JointState = _message(
    "sensor_msgs",
    "JointState",
    header=Header,
    name=_NAMES,
    position=_NUMBERS,
    velocity=_NUMBERS,
    effort=_NUMBERS,
)
JointTrajectoryPoint = _message(
    "trajectory_msgs",
    "JointTrajectoryPoint",
    **dict.fromkeys(POINT_LISTS, _NUMBERS),
    time_from_start=Duration,
)
JointTrajectory = _message(
    "trajectory_msgs",
    "JointTrajectory",
    header=Header,
    joint_names=_NAMES,
    points=_sequence[JointTrajectoryPoint],
)


def trajectory(start: float, names: list[str], field: str, rows: NDArray[np.float64], rate_hz: float) -> Any:
    """A row a tick, as each point's `field`. cyclonedds would take a millisecond to write the points."""
    message = JointTrajectory(Header(Time(*split_seconds(start)), ""), names, [])
    data = bytearray(message.serialize(use_version_2=False))
    struct.pack_into("=I", data, len(data) - 4, len(rows))
    before = POINT_LISTS.index(field)
    length, end = (
        bytes(4 * before) + struct.pack("=I", len(names)),
        bytes(4 * (len(POINT_LISTS) - before - 1)),
    )
    for tick, row in enumerate(rows, 1):
        data += length
        data += bytes((CDR_HEADER_BYTES - len(data)) % 8) + row.tobytes()
        data += end + struct.pack("=iI", *split_seconds(tick / rate_hz))
    message.serialize = lambda **_: bytes(data)
    return message


def stamp_of(message: Any) -> float:
    return message.header.stamp.sec + message.header.stamp.nanosec / 1e9


def split_seconds(seconds: float) -> tuple[int, int]:
    return divmod(round(seconds * 1e9), 10**9)
