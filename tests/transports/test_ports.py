import socket
import sys

import pytest

from qi_models.errors import LoadError
from qi_server.access import bind
from qi_server.settings import ServerSettings
from qi_server.transports import load_transports
from tests.server.test_access import make_certificate


def test_ports_that_cannot_be_served_stop_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for settings, reason in [
            ({"grpc_port": busy.getsockname()[1]}, "Address already in use"),
            ({"rest_port": 8001, "groot_port": 8001}, "port 8001 is given to several"),
            ({"lerobot_port": 0, "api_key": "key"}, "cannot send the key"),
            ({"groot_port": 0, **make_certificate(tmp_path)}, "cannot speak TLS"),
        ]:
            with pytest.raises(LoadError, match=reason):
                bind(ServerSettings(port=0, **settings))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    monkeypatch.delitem(sys.modules, "qi_server.transports.groot", raising=False)
    with pytest.raises(LoadError, match=r"--groot-port needs zmq.*\[zmq\]"):
        load_transports(["groot"])
