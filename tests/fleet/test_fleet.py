"""Two CPU replicas on a real local Ray. Run it through tests/isolated, with no other tests."""

import ipaddress
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from websockets.exceptions import InvalidStatus, WebSocketException

from qi_models.errors import LoadError
from qi_server import Policy
from qi_server.fleet import ray_cluster, serving_fleet
from qi_server.settings import Settings
from tests.server.live import TOP, get, observe, raw_stream, scrape, stock_client, until
from tests.server.test_updates import trained

MODEL, KEY = "random:pi05-tiny", "s3cret"
SETTINGS = {"device": "cpu", "steps": 1, "max_batch": 2, "weight_updates": True}
HEADERS = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def fleet():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/isolated"
    with ray_cluster(), serving_fleet(MODEL, Settings(port=0, replicas=2, api_key=KEY, **SETTINGS)) as fleet:
        yield fleet
    # Here no packet can leave, so the kernel counts each that was meant to.
    names, counts = re.findall(r"^Ip: (.*)", Path("/proc/net/snmp").read_text(), re.MULTILINE)
    assert dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"] == "0"


@pytest.fixture(scope="module")
def twin():
    """It gets each update that the fleet gets."""
    return Policy.load(MODEL, **SETTINGS)


def by_replica(fleet, name):
    return {key[1]: value for key, value in scrape(fleet.url).items() if key[0] == name}


def started(title):
    """Of the processes that this one has started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * (title in " ".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


@contextmanager
def clients_of_both(fleet):
    with ExitStack() as stack:
        until(lambda: list(by_replica(fleet, "qi_clients").values()) == [0, 0])
        clients = []
        while not all(by_replica(fleet, "qi_clients").values()):
            assert len(clients) < 20
            clients.append(stack.enter_context(stock_client(fleet.url, api_key=KEY)))
        yield clients


def assert_serves(client, twin, seed=0):
    reply, expected = client.infer(observe(seed)), twin.infer(observe(seed))
    assert reply["weights_version"] == expected["weights_version"]
    np.testing.assert_allclose(reply["actions"], expected["actions"], atol=1e-4)


def test_ray_is_given_no_cause_to_call_out(fleet):
    import ray

    (reporter,) = started("dashboard/dashboard.py")
    variables = reporter.environ()
    assert "type: local" in Path(variables["HOME"], "ray_bootstrap_config.yaml").read_text()
    assert (variables["RAY_USAGE_STATS_ENABLED"], variables["RAY_AUTH_MODE"]) == ("0", "token")
    assert all(ipaddress.ip_address(node["NodeManagerAddress"]).is_loopback for node in ray.nodes())


def test_both_protocols_and_their_checks_are_those_of_one_server(fleet, twin):
    for headers, status in (({}, "401"), (HEADERS | {"Origin": "http://page.example"}, "403")):
        with pytest.raises(InvalidStatus, match=status), raw_stream(fleet.url, additional_headers=headers):
            pass
    with stock_client(fleet.url, api_key=KEY) as client:
        assert client.get_server_metadata()["max_message_bytes"] == 16 * 10**6
        with pytest.raises(RuntimeError, match=TOP):
            client.infer(observe() | {TOP: None})
        assert_serves(client, twin)
    assert get(fleet.url, "/readyz") == (200, "OK\n")


def test_a_second_fleet_does_not_replace_the_first(fleet):
    with (
        pytest.raises(LoadError, match="has a fleet already"),
        serving_fleet(MODEL, Settings(port=0, replicas=1)),
    ):
        pass


def test_a_connection_stays_with_its_replica(fleet, twin):
    before = by_replica(fleet, "qi_requests_total")
    with raw_stream(fleet.url, additional_headers=HEADERS) as stream:
        for id in range(8):  # Only the replica that got the first knows the prompt.
            actions = stream.ask(id, observe(id) | ({"prompt": None} if id else {}))["actions"]
            np.testing.assert_allclose(actions, twin.infer(observe(id))["actions"], atol=1e-4)
    after = by_replica(fleet, "qi_requests_total")
    assert sorted(after[replica] - before[replica] for replica in after) == [0, 8]


def test_an_update_reaches_every_replica_and_a_bad_one_none(fleet, twin):
    with clients_of_both(fleet) as clients:
        state_dict = trained(twin)
        assert fleet.update_weights(state_dict) == twin.update_weights(state_dict)
        with pytest.raises(LoadError, match="missing"):
            fleet.update_weights({})
        for client in clients:
            assert_serves(client, twin)


def test_the_clients_of_a_killed_replica_go_on_and_its_successor_catches_up(fleet, twin):
    def robot(number):
        while not done.is_set():
            try:
                with stock_client(fleet.url, api_key=KEY) as client:
                    while not done.wait(0.2):
                        assert_serves(client, twin, number)
                        chunks[number] += 1
            except WebSocketException:
                losses[number] += 1

    state_dict = trained(twin, seed=1)
    assert fleet.update_weights(state_dict) == twin.update_weights(state_dict)
    until(lambda: list(by_replica(fleet, "qi_clients").values()) == [0, 0])
    done, chunks, losses = threading.Event(), np.zeros(6, int), np.zeros(6, int)
    with ThreadPoolExecutor(len(chunks)) as pool:
        robots = [pool.submit(robot, number) for number in range(len(chunks))]
        try:
            until(lambda: chunks.min() > 0)
            before = by_replica(fleet, "qi_clients")
            assert min(before.values()) > 0
            started("ServeReplica")[0].kill()
            until(lambda: losses.any())
            so_far = chunks.copy()
            until(lambda: (chunks - so_far).min() > 2 or any(robot.done() for robot in robots))
        finally:
            done.set()
        for robot in robots:
            robot.result()
    after = until(lambda: len(now := by_replica(fleet, "qi_clients")) == 2 and now, 120)
    (killed,) = before.keys() - after.keys()
    assert np.count_nonzero(losses) == before[killed]
    with clients_of_both(fleet) as clients:
        for client in clients:
            assert_serves(client, twin)
