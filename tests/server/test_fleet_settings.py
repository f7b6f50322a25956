"""What a fleet refuses before Ray is started. tests/fleet has the rest."""

import os
import sys

import pytest

from qi_models.errors import LoadError
from qi_server.fleet.cluster import ray_cluster
from qi_server.fleet.deploying import _gpus_each, check_fleet
from qi_server.settings import Settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "set QI_API_KEY"),
        ({"ray_address": "127.0.0.1:1"}, "set QI_API_KEY"),
        ({"replicas": None}, "needs replicas"),
        ({"rest_port": 0}, "rest_port is for a single server"),
        ({"record": "calls"}, "record is for a single server"),
    ],
)
def test_settings_that_a_fleet_cannot_keep(settings, message):
    with pytest.raises(LoadError, match=message):
        check_fleet(Settings(**{"port": 0, "replicas": 2} | settings))


@pytest.mark.parametrize(("address", "message"), [(None, "imported already"), ("local", "HOST:PORT")])
def test_ray_is_never_started_with_its_defaults(monkeypatch, address, message):
    monkeypatch.setitem(sys.modules, "ray", object())
    before = dict(os.environ)
    with pytest.raises(LoadError, match=message), ray_cluster(address):
        pass
    assert os.environ == before


def test_each_replica_gets_gpus_of_its_own():
    assert (
        _gpus_each(Settings(replicas=2), present=0) == _gpus_each(Settings(replicas=2, device="cpu"), 2) == 0
    )
    assert _gpus_each(Settings(replicas=2), present=2) == 1
    assert _gpus_each(Settings(replicas=2, guidance_parallel=True, tensor_parallel=2), present=8) == 4
    with pytest.raises(LoadError, match="3 need 3 GPUs, and the cluster has 2"):
        _gpus_each(Settings(replicas=3), present=2)
