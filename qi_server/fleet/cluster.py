"""Starting or joining Ray. Left to its defaults, it queries cloud metadata addresses and reports its use."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from qi_models.errors import LoadError
from qi_models.extras import needing_extra
from qi_models.files import first_line

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/"}


@contextmanager
def ray_cluster(address: str | None = None) -> Iterator[None]:
    """Joins the cluster at `address`, or starts one that only this program and its replicas can use."""
    with _environment(NO_REPORTS), _joined(address) if address else _private():
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if not address.rpartition(":")[2].isdigit() or "/" in address:
        # To Ray, some words mean that it is to start a cluster, which would have its defaults.
        raise LoadError(f"ray_address: got {address!r}, expected the HOST:PORT of a cluster's head")
    with needing_extra("ray", "--replicas"):
        import ray
    try:
        connection = ray.init(address=address)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise LoadError(f"ray_address {address}: {first_line(error)}") from error
    with connection:
        yield


@contextmanager
def _private() -> Iterator[None]:
    if "ray" in sys.modules:
        raise LoadError("Ray has been imported already, so it can no longer be kept to this machine")
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the node's address loopback.
        # Whoever can call Ray can run code, and some of its ports are open on every interface.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with _environment(variables), TemporaryDirectory(prefix="qi-ray-") as home:
        with needing_extra("ray", "--replicas"):
            import ray
        # Ray asks the clouds where it runs unless this file tells it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # The replicas keep the real home, which has the hub's cache.
        for_replicas = {"env_vars": {"HOME": str(Path.home())}}
        with _environment({"HOME": home}):
            connection = ray.init(address="local", include_dashboard=False, runtime_env=for_replicas)
        with connection:
            yield


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
