"""A DDS participant with ROS 2's topic names and QoS."""

import os
from typing import Any

from cyclonedds.core import DDSException, Policy, Qos
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.pub import DataWriter
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from cyclonedds.util import duration

from qi_models.errors import LoadError
from qi_server.ros.messages import TYPE_HASHES

MAX_DOMAIN = 232
LIMITS = '<Internal><MaxSampleSize>34 MB</MaxSampleSize><SocketReceiveBufferSize max="34 MB"/></Internal>'
"""3840x2160 with alpha fits. DDS drops a larger message as it arrives, and what overflows the socket."""
LOOPBACK = (
    '<General><Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces></General>'
    "<Discovery><ParticipantIndex>auto</ParticipantIndex><MaxAutoParticipantIndex>32</MaxAutoParticipantIndex>"
    '<Peers><Peer address="127.0.0.1"/></Peers></Discovery>'
)
LOOPBACK_VARIABLES = {"ROS_LOCALHOST_ONLY": "1", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}


class Node:
    def __init__(self, limits: str = LIMITS) -> None:
        """Joins the domain that ROS 2's variables name."""
        domain = os.environ.get("ROS_DOMAIN_ID") or "0"
        if not domain.isdecimal() or int(domain) > MAX_DOMAIN:
            raise LoadError(f"ROS_DOMAIN_ID: got {domain!r:.80}, expected 0 to {MAX_DOMAIN}")
        is_local = any(os.environ.get(name) == value for name, value in LOOPBACK_VARIABLES.items())
        parts = (limits, LOOPBACK * is_local, os.environ.get("CYCLONEDDS_URI"))
        try:
            self._domain = Domain(int(domain), ",".join(filter(None, parts)))
            self._participant = DomainParticipant(int(domain))
        except (DDSException, UnicodeError) as error:
            raise LoadError(f"DDS cannot start; check CYCLONEDDS_URI: {error}") from error

    def reader(self, topic: str, kind: Any, depth: int, reliable: bool = True) -> DataReader[Any]:
        return DataReader(self._participant, self._topic(topic, kind), _qos(kind, depth, reliable))

    def writer(self, topic: str, kind: Any) -> DataWriter[Any]:
        return DataWriter(self._participant, self._topic(topic, kind), _qos(kind, 1, True))

    def _topic(self, topic: str, kind: Any) -> Topic[Any]:
        return Topic(self._participant, f"rt{topic}", kind)


def _qos(kind: Any, depth: int, reliable: bool) -> Qos:
    """Volatile, so that no task or trajectory from before a start is ever played."""
    return Qos(
        Policy.Reliability.Reliable(duration(milliseconds=100))
        if reliable
        else Policy.Reliability.BestEffort,
        Policy.Durability.Volatile,
        Policy.History.KeepLast(depth),
        Policy.DataRepresentation(use_cdrv0_representation=True),
        Policy.Userdata(f"typehash=RIHS01_{TYPE_HASHES[kind.__name__]};".encode()),
    )
