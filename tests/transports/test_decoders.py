"""Whatever bytes come, a decoder and the checks behind it give an observation or a `RequestError`."""

import pickle
import pickletools
import sys
from contextlib import suppress
from dataclasses import make_dataclass
from functools import cache
from types import ModuleType
from unittest.mock import patch

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from qi_models.errors import RequestError
from qi_server import wire
from qi_server.settings import ServerSettings
from qi_server.transports import groot, grpc, lerobot, rest, rpc
from qi_server.transports.modalities import Modalities
from qi_server.transports.naming import Naming
from qi_server.transports.pickles import read_pickle, to_numpy
from tests.server.live import STATE, TOP, WRIST, load
from tests.server.test_wire import dtypes, messages
from tests.transports.ways import compress, npy_hooks, observe_request, to_groot, to_json, to_proto

FRAME = np.zeros((8, 8, 3), np.uint8)
OBSERVATION = {TOP: FRAME, WRIST: FRAME, STATE: np.ones(8), "prompt": "wave"}
MOTION = {"committed_actions": np.ones((2, 7)), "inference_delay": 1}
JOINTS = list("abcdefgh")
SETUP = lerobot.Setup(JOINTS, {"top": TOP, "wrist": WRIST}, 5)
RAW = dict.fromkeys(JOINTS, np.float32(1)) | {"a": 1.0, "top": FRAME, "wrist": FRAME.copy(), "task": "wave"}
TIMED = {"timestamp": 0.0, "timestep": 3, "observation": RAW, "must_go": False}
CONFIG = {
    "policy_type": "pi05",
    "pretrained_name_or_path": "x",
    "lerobot_features": {STATE: {"names": JOINTS}, TOP: {}},
    "actions_per_chunk": 5,
    "rename_map": {TOP: WRIST},
}


def lerobots(name, fields, protocol=4):
    """A pickle of LeRobot's class of that name."""
    module = ModuleType("lerobot.async_inference.helpers")
    kind = vars(module)[name] = make_dataclass(name, fields)
    kind.__module__ = module.__name__
    with patch.dict(sys.modules, {"lerobot": module, module.__name__: module}):
        return pickle.dumps(kind(**fields), protocol)


@cache
def decoders():
    """Each with a message that it takes."""
    policy = load(steps=1)
    modalities, naming = Modalities(policy, ServerSettings()), Naming(policy.reader)

    def checked(decode):
        def read(data):
            policy.reader.read(observation := decode(data))
            policy.motions.read(observation)

        return read

    def from_groot(data):
        return modalities.observation(modalities.read(groot.read_call(data).fields.get("data")), 0)

    from_lerobot = checked(lambda data: lerobot.read_observation(data, SETUP, naming).observation)
    call = {"data": {"observation": to_groot(OBSERVATION)}}
    return {
        "msgpack": (checked(wire.unpack), wire.pack(OBSERVATION | MOTION)),
        "json": (
            checked(lambda data: rest.read_json(data, policy.reader.camera_keys)),
            to_json(compress(OBSERVATION) | MOTION).encode(),
        ),
        "grpc": (
            checked(lambda data: grpc.read_fields(rpc.parse(grpc.proto.Observation, data))),
            to_proto(OBSERVATION | MOTION).SerializeToString(),
        ),
        "grpc stream": (
            checked(lambda data: grpc.read_request(data).get("observation")),
            observe_request(1, OBSERVATION, tick=2).SerializeToString(),
        ),
        "groot": (checked(from_groot), msgpack.packb(call, default=msgpack_numpy.encode)),
        "groot npy": (checked(from_groot), msgpack.packb(call, default=npy_hooks()[0])),
        "lerobot": (from_lerobot, lerobots("TimedObservation", TIMED)),
        "lerobot 5": (from_lerobot, lerobots("TimedObservation", TIMED, protocol=5)),
        "lerobot setup": (
            lambda data: lerobot.read_setup(data, policy.metadata),
            lerobots("RemotePolicyConfig", CONFIG),
        ),
    }


def mutate(data, random):
    data = bytearray(data)
    for _ in range(random.integers(1, 4)):
        at, source, size = *random.integers(len(data), size=2), random.integers(1, 12)
        edits = (
            random.bytes(1),
            bytes([data[at] ^ 1 << random.integers(8)]),
            data[source : source + size],
            b"",
        )
        data[at : at + random.choice([0, 1, 1, 1, size])] = edits[random.integers(len(edits))]
    return bytes(data)


@pytest.mark.parametrize(
    "name",
    ["msgpack", "json", "grpc", "grpc stream", "groot", "groot npy", "lerobot", "lerobot 5", "lerobot setup"],
)
def test_damaged_messages(name, rounds=2000):
    (decode, whole), random, refused = decoders()[name], np.random.default_rng(0), 0
    decode(whole)
    for _ in range(rounds):
        try:
            decode(mutate(whole, random))
        except RequestError as error:
            refused += 1
            assert len(str(error).encode(errors="replace")) < 2000
    assert rounds / 10 < refused < rounds


@settings(max_examples=300)
@given(st.sampled_from([*RAW, *TIMED, *CONFIG, "video", "state", "language", "task"]), messages)
def test_any_value_in_any_field(key, value):
    def changed(fields):
        return fields | ({key: value} if key in fields else {})

    nested = changed({name: changed(part) for name, part in to_groot(OBSERVATION).items()})
    for name, data in [
        ("lerobot", lerobots("TimedObservation", changed(TIMED | {"observation": changed(RAW)}))),
        ("lerobot setup", lerobots("RemotePolicyConfig", changed(CONFIG))),
        ("groot", msgpack.packb({"data": {"observation": nested}}, default=msgpack_numpy.encode)),
    ]:
        with suppress(RequestError):
            decoders()[name][0](data)


@given(npst.arrays(dtypes, npst.array_shapes(min_dims=0)), st.randoms(), st.sampled_from([4, 5]))
def test_arrays_are_read_as_their_writers_read_them(array, random, protocol):
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    np.testing.assert_array_equal(to_numpy("", read_pickle(pickle.dumps(array, protocol))), array)
    for encode in (msgpack_numpy.encode, npy_hooks()[0]):
        read = groot.read_call(msgpack.packb({"x": array}, default=encode)).fields["x"]
        np.testing.assert_array_equal(read, array, strict=True)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_runs_nothing(tmp_path, protocol):
    data = pickle.dumps(Touch(tmp_path / "ran"), protocol)
    assert any(opcode.name == "REDUCE" for opcode, *_ in pickletools.genops(data))
    with pytest.raises(RequestError, match=r"GLOBAL|'open', which is refused"):
        read_pickle(data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps(np.array([None])), "object arrays are refused"),
        (b"Nr\xff\xff\xff\x7f.", "LONG_BINPUT"),
        (b"\x96" + (2**62).to_bytes(8, "little"), "cannot be read"),
        (b")" + b"\x85" * 10**6, "over 65536 instructions"),
        (b"})" + b"\x85" * 60_000 + b"Ns.", "cannot be read"),
    ],
    ids=["objects", "huge memo", "huge bytes", "long", "deep key"],
)
def test_pickles_that_would_cost_much_are_refused(data, reason):
    with pytest.raises(RequestError, match=reason):
        to_numpy("", read_pickle(data))
