"""The frame that holds a whole WebSocket message (RFC 6455, 5.2). The websockets library does all else."""

import struct

from websockets.frames import Opcode, apply_mask  # type: ignore[attr-defined]

__all__ = ["FINAL", "LENGTH_BYTES", "MASKED", "MASK_BYTES", "apply_mask", "frame_header"]

FINAL = MASKED = 0x80
MASK_BYTES = 4
LENGTH_BYTES = {126: 2, 127: 8}
"""The lengths which say that the real one follows, in so many bytes."""


def frame_header(opcode: Opcode, size: int, mask: bytes = b"") -> bytes:
    first, masked = FINAL | opcode, MASKED if mask else 0
    if size < 126:
        return struct.pack("!BB", first, masked | size) + mask
    if size < 2**16:
        return struct.pack("!BBH", first, masked | 126, size) + mask
    return struct.pack("!BBQ", first, masked | 127, size) + mask
