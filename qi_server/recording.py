"""Recordings of calls, in MCAP files. See docs/verify.md for the format."""

import logging
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mcap.exceptions import McapError
from mcap.records import Message, Metadata
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC, CompressionType, IndexType, Writer

from qi_models.errors import LoadError
from qi_models.interface import Floats
from qi_server import wire

log = logging.getLogger(__name__)

VERSION, SERVED = "1", "Qi"
SEGMENTS = "qi-" + "[0-9]" * 8 + ".mcap"
MOTION_KEYS = ("committed_actions", "inference_delay", "execution_horizon", "last_action")


class Entry(NamedTuple):
    message: dict[str, Any]
    """The observation as it came, with the noise that was used."""
    actions: Floats | None
    source: str
    precision: str
    inputs: dict[str, Any]
    """What a training stack made of the observation for its network: `tokens` and the normalised `state`."""

    @property
    def is_served(self) -> bool:
        return self.source == SERVED


def without_motion(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in MOTION_KEYS}


def start_file(file: BinaryIO, facts: Mapping[str, str]) -> tuple[Writer, int]:
    """The writer and its channel. Each message is written at once, as a chunk with its own checksum."""
    writer = Writer(file, chunk_size=1, compression=CompressionType.NONE, index_types=IndexType.ALL)
    writer.start()
    writer.add_metadata("qi", {"version": VERSION, "source": SERVED, **facts})
    return writer, writer.register_channel("/calls", "msgpack", schema_id=0)


def read(path: Path) -> Iterator[Entry]:
    """One file, or the recorder's folder from its oldest call on."""
    for file in sorted(path.glob(SEGMENTS)) if path.is_dir() else [path]:
        try:
            with file.open("rb") as stream:
                yield from _read_file(stream, file, in_folder=path.is_dir())
        except OSError as error:
            if not (path.is_dir() and isinstance(error, FileNotFoundError)):  # A live recorder deleted it.
                raise LoadError(f"{file}: {error.strerror}") from error


def _read_file(stream: BinaryIO, path: Path, in_folder: bool) -> Iterator[Entry]:
    facts: dict[str, str] = {}
    size, calls = path.stat().st_size, 0
    try:
        for record in StreamReader(stream, validate_crcs=True, record_size_limit=size).records:
            if isinstance(record, Metadata) and record.name == "qi":
                facts = record.metadata
            elif isinstance(record, Message):
                if facts.get("version") != VERSION:
                    raise LoadError(f"{path} is not a recording of Qi's format version {VERSION}")
                call = wire.unpack(record.data)
                message = {**call["observation"], "noise": call["noise"]}
                message.pop("seed", None)
                yield Entry(
                    message,
                    call["actions"],
                    facts["source"],
                    facts["precision"],
                    dict(call.get("inputs", {})),
                )
                calls += 1
    except (McapError, ValueError, KeyError, TypeError, OverflowError, MemoryError, struct.error) as error:
        stream.seek(max(0, size - len(MCAP0_MAGIC)))
        # Only the recorder's files may lack their end: it was running, or lost its power.
        is_recorders = facts.get("source") == SERVED or in_folder
        if (stream.read() == MCAP0_MAGIC and size > len(MCAP0_MAGIC)) or not is_recorders:
            raise LoadError(f"{path} is damaged, cut short or not MCAP, after {calls} calls") from error
        log.warning("%s was never closed; its first %d calls are whole", path, calls)
