from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from openpi_client import msgpack_numpy

from qi_models.errors import RequestError
from qi_server import wire

dtypes = st.one_of(
    npst.boolean_dtypes(), npst.integer_dtypes(), npst.unsigned_integer_dtypes(), npst.floating_dtypes()
)
arrays = npst.arrays(
    dtypes | npst.unicode_string_dtypes() | npst.byte_string_dtypes(),
    npst.array_shapes(min_dims=0, min_side=0),
)
plain = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
messages = st.recursive(
    plain | arrays | arrays.map(np.transpose) | dtypes.flatmap(npst.from_dtype),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def assert_same(got, sent):
    if isinstance(sent, dict):
        assert list(got) == list(sent)
        assert_same(list(got.values()), list(sent.values()))
    elif isinstance(sent, list):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    else:
        assert got == sent or (np.isnan(got) and np.isnan(sent))


@given(messages)
def test_agrees_with_openpis_packer(message):
    theirs = msgpack_numpy.packb(message)
    assert wire.pack(message) == wire.Packer().pack(message) == theirs
    assert_same(wire.unpack(theirs), message)


def read_or_refuse(data):
    """What is read holds only what can be sent again."""
    with suppress(RequestError):
        wire.pack(wire.unpack(data))


@given(st.binary())
def test_any_bytes_are_read_or_refused(data):
    read_or_refuse(data)


@given(messages.map(wire.pack), st.integers(0), st.integers(0, 2), st.binary(max_size=2))
def test_damaged_messages_are_read_or_refused(data, place, cut, insert):
    place %= len(data)
    read_or_refuse(data[:place] + insert + data[place + cut :])


@given(
    st.sampled_from([b"__ndarray__", b"__npgeneric__"]),
    st.binary(max_size=8) | messages,
    st.from_regex(r"[<>|]?[biufSUOVcM][0-9]{0,2}", fullmatch=True) | messages,
    st.lists(st.integers(-1, 8) | messages, max_size=3) | messages,
    st.booleans(),
)
def test_any_tagged_map_is_read_or_refused(tag, data, dtype, shape, in_list):
    tagged = {tag: True, b"data": data, b"dtype": dtype, b"shape": shape}
    read_or_refuse(wire.pack([tagged] if in_list else tagged))


@pytest.mark.parametrize("wrap", [lambda bad: bad, lambda bad: [bad], lambda bad: {"key": [[bad]]}])
@pytest.mark.parametrize("dtype", ["|O", "O8", "|V8", "<c8", "<M8[s]", "f4,O", [["a", "O"]]])
def test_other_dtypes_are_refused_wherever_they_stand(wrap, dtype):
    bad = {b"__ndarray__": True, b"data": b"\0" * 8, b"dtype": dtype, b"shape": [1]}
    with pytest.raises(RequestError, match="dtype"):
        wire.unpack(msgpack.packb(wrap(bad)))


@pytest.mark.parametrize("depth", [1000, 10**6])
@pytest.mark.parametrize("level", [b"\x91", b"\x81\xa1k"], ids=["lists", "maps"])
@pytest.mark.parametrize("field", [b"data", b"dtype", b"shape"])
def test_deep_nesting_is_refused(depth, level, field):
    tagged = {b"__ndarray__": True, b"data": b"\0", b"dtype": "|u1", b"shape": [1]} | {field: "deep"}
    with pytest.raises(RequestError):
        wire.unpack(msgpack.packb(tagged).replace(b"\xa4deep", level * depth + b"\0"))


@pytest.mark.parametrize("message", [[0] * 4097, [[0] * 4096] * 16, [[[]] * 4096] * 16])
def test_too_many_items_are_refused(message):
    assert wire.unpack(wire.pack(message[:7])) == message[:7]
    with pytest.raises(RequestError, match=r"over 65536 items|4097 exceeds"):
        wire.unpack(wire.pack(message))
