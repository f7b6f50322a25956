import json

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from qi_server.calls import Chunk
from qi_server.transports import grpc as transport
from tests.server.live import STATE, TOP, Gate, observe, scrape, serve_all, stock_client, until
from tests.server.test_access import make_certificate
from tests.server.test_chunking import TAIL
from tests.server.test_supervision import fail
from tests.transports.conftest import KEY
from tests.transports.ways import compress, from_matrix, grpc_stub, observe_request, proto, to_proto


@pytest.fixture
def stub(server):
    with grpc_stub(server.grpc) as stub:
        yield stub


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error:
        call(*arguments, **options)
    return error.value.code(), error.value.details()


def test_every_field_arrives(stub, policy):
    fields = {"committed_actions": TAIL, "inference_delay": 0, "execution_horizon": 4, "last_action": TAIL[0]}
    noisy = {key: value for key, value in observe().items() if key != "seed"} | {"noise": np.ones((10, 32))}
    for observation in (compress(observe(1)) | fields, noisy):
        chunk = stub.Infer(to_proto(observation))
        np.testing.assert_array_equal(from_matrix(chunk.actions), policy.infer(observation)["actions"])
    assert chunk.timing["infer_ms"] > 0
    model = stub.Describe(proto.DescribeRequest())
    assert (model.horizon, model.inputs[STATE].shape, model.random_weights) == (10, [8], True)
    assert json.loads(model.metadata_json)["inputs"] == policy.metadata["inputs"]


def test_a_chunk_has_all_that_a_reply_can(stub, policy, monkeypatch):
    reply = Chunk.reply
    monkeypatch.setattr(policy, "weights_version", 3)
    monkeypatch.setattr(Chunk, "reply", lambda chunk: reply(chunk._replace(reasoning="a cup")))
    (answer,) = stub.Stream(iter([observe_request(0, observe())]))
    for chunk in (stub.Infer(to_proto(observe())), answer.chunk):
        assert (chunk.weights_version, chunk.reasoning) == (3, "a cup")


def test_a_stream_answers_everything_before_it_ends(stub, policy, monkeypatch):
    def requests():
        yield observe_request(0, observe(0))
        gate.await_run()
        yield observe_request(1, observe(1))
        yield proto.Request(reset={"seed": 5})
        yield proto.Request()
        yield observe_request(2, observe(2))
        yield observe_request(3, {key: value for key, value in observe(3).items() if key != "seed"})

    gate = Gate(policy, monkeypatch)
    answers = stub.Stream(requests(), timeout=60)
    early = [next(answers) for _ in range(5)]
    assert [(a.WhichOneof("type"), a.id, a.dropped.reason or a.error.cause) for a in early] == [
        *(("dropped", id, "reset") for id in (0, 1)),
        ("reset", 0, ""),
        ("error", 0, "malformed"),
        ("dropped", 2, "superseded"),
    ]
    gate.open()
    (last,) = answers
    np.testing.assert_array_equal(
        from_matrix(last.chunk.actions), policy.infer(observe(3) | {"seed": 5})["actions"]
    )


def test_a_stream_that_is_not_read_is_cut_off(server, stub, monkeypatch):
    monkeypatch.setattr(transport, "MAX_UNREAD_BYTES", -1)
    answers = stub.Stream(iter([proto.Request()] * 5), timeout=60)
    assert failure(list, answers)[0] == StatusCode.RESOURCE_EXHAUSTED
    assert scrape(server.url)["qi_errors_total", "slow_reader"] == 1
    until(lambda: scrape(server.url)["qi_clients",] == 0)


def changed(**fields):
    message = to_proto(observe())
    message.MergeFrom(proto.Observation(**fields))
    return message.SerializeToString()


@pytest.mark.parametrize(
    ("data", "code", "reason"),
    [
        (lambda: b"", "INVALID_ARGUMENT", "missing"),
        (lambda: changed()[:-9], "INVALID_ARGUMENT", "cannot be read as qi.v1.Observation"),
        (lambda: changed(images={TOP: {"rgb": b"123"}}), "INVALID_ARGUMENT", f"{TOP}: got 3 values"),
        (lambda: changed(state={STATE: {"values": [np.inf] * 8}}), "INVALID_ARGUMENT", "got NaN"),
        (lambda: changed(state={TOP: {}}), "INVALID_ARGUMENT", "it came twice"),
        (lambda: changed(last_action={"values": [0] * 10**5}), "RESOURCE_EXHAUSTED", "100000 numbers"),
        (lambda: b"\x0a\x00" * 10**5, "RESOURCE_EXHAUSTED", "fields"),
        (lambda: bytes(10**6 + 1), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
)
def test_refused(stub, data, code, reason):
    got, details = failure(stub.channel.unary_unary("/qi.v1.Policy/Infer"), data())
    assert (got.name, reason in details) == (code, True)
    assert stub.Infer(to_proto(observe())).actions.rows == 10


def test_the_key_and_the_limit_on_clients(locked):
    message, key = to_proto(observe()), [("authorization", f"Bearer {KEY}")]
    with grpc_stub(locked.grpc) as stub:
        for wrong in ([], [("authorization", "Bearer s3cre")]):
            assert failure(stub.Infer, message, metadata=wrong)[0] == StatusCode.UNAUTHENTICATED
            assert (
                failure(stub.Describe, proto.DescribeRequest(), metadata=wrong)[0].name == "UNAUTHENTICATED"
            )
            assert failure(list, stub.Stream(iter([]), metadata=wrong))[0] == StatusCode.UNAUTHENTICATED
        assert stub.Infer(message, metadata=key).actions.rows == 10
        with stock_client(locked.url, api_key=KEY):
            assert failure(stub.Infer, message, metadata=key)[0] == StatusCode.RESOURCE_EXHAUSTED


def test_health_and_reflection_over_tls(policy, tmp_path, monkeypatch):
    def status():
        return HealthCheckResponse.ServingStatus.Name(health.Check(HealthCheckRequest()).status)

    monkeypatch.setattr(transport, "WATCH_SECONDS", 0.02)
    files = make_certificate(tmp_path)
    trusting = grpc.ssl_channel_credentials(files["tls_cert"].read_bytes())
    with serve_all(policy, ["grpc"], **files) as server, grpc_stub(server.grpc, trusting) as stub:
        health, reflected = HealthStub(stub.channel), ProtoReflectionDescriptorDatabase(stub.channel)
        assert "qi.v1.Policy" in reflected.get_services()
        (service,) = reflected.FindFileContainingSymbol("qi.v1.Policy").service
        assert [method.name for method in service.method] == ["Describe", "Infer", "Stream"]
        assert status() == "SERVING"
        monkeypatch.setattr(policy.engine, "run_batch", fail)
        assert failure(stub.Infer, to_proto(observe()))[0] == StatusCode.INTERNAL
        until(lambda: status() == "NOT_SERVING")
