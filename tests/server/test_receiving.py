"""Our reader of frames, against the websockets library's own, on the same bytes."""

import asyncio
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from qi_server.framing import frame_header
from qi_server.receiving import FrameReceiver

LIMIT = 70_000
payloads = st.builds(
    lambda pattern, size: (pattern * size)[:size],
    st.binary(min_size=1, max_size=7),
    st.sampled_from([0, 1, 125, 126, 127, 2**16 - 1, 2**16, LIMIT, LIMIT + 1]),
)


def frames(first_bytes):
    return st.builds(
        lambda first, data: bytes([first]) + Frame(Opcode.BINARY, data).serialize(mask=True)[1:],
        first_bytes,
        payloads,
    )


usual = frames(st.just(0x82))
pieces = usual | usual | frames(st.sampled_from([0x89, 0x8A, 0x02, 0x80, 0x81, 0x88, 0xC2])) | st.binary()


class Connection:
    """The library's parser, and a transport that gives data to whichever protocol it has."""

    def __init__(self):
        self.parser, self.frames, self.reader = Protocol(Side.SERVER, max_size=LIMIT), [], self
        self.transport = SimpleNamespace(set_protocol=lambda reader: setattr(self, "reader", reader))
        self.process_event = self.frames.append

    def data_received(self, data):
        self.parser.receive_data(data)
        self.frames += self.parser.events_received()

    def feed(self, data):
        while data and isinstance(self.reader, asyncio.BufferedProtocol):
            buffer = self.reader.get_buffer(-1)
            size = min(len(buffer), len(data))
            buffer[:size], data = data[:size], data[size:]
            self.reader.buffer_updated(size)
        if data:
            self.data_received(data)


@given(st.lists(pieces, max_size=6).map(b"".join), st.sampled_from([101, 4096, 10**6]), st.integers(0, 14))
def test_any_bytes_in_any_pieces_read_as_the_library_reads_them(data, step, first):
    # Noise that ends inside a header is no fault yet to us, and may be one to the library.
    data += Frame(Opcode.BINARY, bytes(200)).serialize(mask=True)
    ours, theirs = Connection(), Connection()
    FrameReceiver(ours, LIMIT)
    ours.feed(data[:first])
    for start in range(first, len(data), step):
        ours.feed(data[start : start + step])
    theirs.feed(data)
    assert ours.frames == theirs.frames
    assert ours.parser.data_to_send() == theirs.parser.data_to_send()


@given(payloads)
def test_headers_are_the_librarys(data):
    assert frame_header(Opcode.BINARY, len(data)) + data == Frame(Opcode.BINARY, data).serialize(mask=False)
