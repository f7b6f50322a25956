import pytest

from tests.server.live import load, serve_all

KEY = "s3cret"


@pytest.fixture(scope="package")
def policy():
    return load(steps=1)


@pytest.fixture(scope="module")
def server(policy):
    with serve_all(policy, seed=0, max_message_mb=1) as server:
        yield server


@pytest.fixture
def locked(policy):
    with serve_all(policy, ("rest", "grpc", "groot"), api_key=KEY, max_connections=1) as server:
        yield server
