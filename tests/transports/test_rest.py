import json
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection

import numpy as np
import pytest
from openapi_schema_validator import validate as validate_body
from openapi_spec_validator import validate

from qi_server import wire
from qi_server.samples import sample_observation
from qi_server.transports import rest
from tests.server.live import STATE, TOP, Gate, get, load, observe, scrape, serve_all, stock_client, until
from tests.server.test_access import make_certificate
from tests.transports.conftest import KEY
from tests.transports.ways import compress, post, to_json


def ask(server, body, *kind, **headers):
    with closing(HTTPConnection(server.rest)) as connection:
        status, reply = post(connection, body, *kind, **headers)
    return status, json.loads(reply)


def body(**changes):
    return to_json(compress(observe()) | changes)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_line_of_the_docs(server, policy, tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/transports.md").read_text()
    line = re.search(r"```sh\n(curl .*?)```", page, re.S)[1].replace("127.0.0.1:8001", server.rest)
    observation = compress(observe(), "JPEG") | {STATE: np.zeros(8), "prompt": "pick up the cup"}
    (tmp_path / "top.jpg").write_bytes(observation[TOP])
    (tmp_path / "wrist.jpg").write_bytes(observation["observation.images.wrist"])
    reply = subprocess.check_output(["bash", "-c", f"export no_proxy='*'\n{line}"], cwd=tmp_path)
    np.testing.assert_array_equal(json.loads(reply)["actions"], policy.infer(observation)["actions"])


def test_the_openapi_document_is_valid_and_describes_the_replies(server):
    document = json.loads(get(server.rest, "/openapi.json")[1])
    validate(document)
    assert {*map(str, map(int, rest.STATUSES.values()))} < {
        *document["paths"]["/v1/infer"]["post"]["responses"]
    }
    for name, value in [
        ("Observation", json.loads(body())),
        ("Chunk", ask(server, body())[1]),
        ("Refusal", ask(server, "{}")[1]),
        ("Model", json.loads(get(server.rest, "/v1/model")[1])),
    ]:
        validate_body(value, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})


def test_json_as_people_write_it(server, policy):
    expected, fields = policy.infer(observe())["actions"], json.loads(body())
    as_uri = json.dumps(fields | {TOP: f"data:image/png;base64,{fields[TOP]}"}, indent=1).replace(
        "\n", "\r\n"
    )
    for data in (as_uri.encode("utf-8-sig"), as_uri.encode("utf-16"), iter([body().encode()])):
        reply = ask(server, data, "application/json; charset=utf-8")[1]
        np.testing.assert_array_equal(reply["actions"], expected)


def test_nested_cameras_infinite_limits_and_tls(tmp_path):
    policy, files = load("pi05", "aloha", steps=1, action_max=(np.inf,) * 14), make_certificate(tmp_path)
    flat = compress(sample_observation(policy.metadata["inputs"], 0, frame=(16, 16))) | {"seed": 1}
    nested = {"images": {key[7:]: flat[key] for key in flat if "/" in key}}
    with serve_all(policy, ["rest"], **files) as server:
        trusting = ssl.create_default_context(cafile=files["tls_cert"])
        with closing(HTTPSConnection(server.rest, context=trusting)) as connection:
            reply = post(connection, to_json(nested | {key: flat[key] for key in flat if "/" not in key}))[1]
            connection.request("GET", "/v1/model")
            assert json.load(connection.getresponse())["action_max"] == [None] * 14
    np.testing.assert_array_equal(json.loads(reply)["actions"], policy.infer(flat)["actions"])


@pytest.mark.parametrize(
    ("data", "kind", "status", "reason"),
    [
        (lambda: "{", "json", 400, "cannot be read as JSON"),
        (lambda: "[1]", "json", 400, "expected a map"),
        (lambda: "{}", "json", 422, "missing"),
        (lambda: body(**{TOP: "abc"}), "json", 422, f"{TOP}: got text that is not base64"),
        (lambda: body(**{TOP: "abcd"}), "json", 422, "not a whole JPEG"),
        (lambda: body(**{STATE: [np.nan] * 8}), "json", 422, "got NaN"),
        (lambda: body(prompt="\ud800"), "json", 422, "not valid UTF-8"),
        (lambda: body(seed=None, noise=np.full((10, 32), 3e38)), "json", 500, "the model gave NaN"),
        (lambda: "[" * 60_000, "json", 413, "nested too deeply"),
        (lambda: "[" + "0," * 10**5, "json", 413, "items"),
        (lambda: bytes(10**6 + 1), "msgpack", 413, "limit of 1000000 bytes"),
        (lambda: iter([bytes(10**5)] * 11), "msgpack", 413, "limit of 1000000 bytes"),
        (lambda: wire.pack(observe())[:-9], "msgpack", 400, "msgpack"),
        (body, "x-www-form-urlencoded", 415, "Content-Type"),
    ],
)
def test_refused(server, data, kind, status, reason):
    before = scrape(server.url)
    got, refusal = ask(server, data(), f"application/{kind}")
    assert (got, reason in refusal["message"]) == (status, True)
    after = scrape(server.url)
    for counter in (("qi_errors_total", refusal["cause"]), ("qi_requests_total",)):
        assert after[counter] == before[counter] + 1


def test_the_key_the_origin_and_the_limit_on_clients(locked):
    key = {"Authorization": f"Bearer {KEY}"}
    assert get(locked.rest, "/v1/model")[0] == 401
    assert ask(locked, body(), Authorization="Bearer s3cre")[0] == 401
    assert ask(locked, body(), Origin="https://other.example", **key)[0] == 403
    assert ask(locked, body(), **key)[0] == 200
    with stock_client(locked.url, api_key=KEY):
        assert ask(locked, body(), **key)[0] == 503
    assert scrape(locked.url)["qi_latency_seconds_count", "total"] == 1


def test_clients_that_stall_or_leave_hold_nothing(server, policy, monkeypatch):
    monkeypatch.setattr(rest, "DEAD_PEER_MS", 50)
    assert ask(server, "{", **{"Content-Length": "2"})[0] == 400
    gate, dropped = Gate(policy, monkeypatch), scrape(server.url)["qi_dropped_total", "reset"]
    with closing(HTTPConnection(server.rest)) as leaving:
        leaving.request("POST", "/v1/infer", body().encode(), {"Content-Type": "application/json"})
        gate.await_run()
        leaving.sock.shutdown(socket.SHUT_RDWR)
    until(lambda: scrape(server.url)["qi_clients",] == 0)
    gate.open()
    until(lambda: scrape(server.url)["qi_dropped_total", "reset"] == dropped + 1)
