"""Who may connect."""

import socket
import ssl
import subprocess
from contextlib import ExitStack
from http.client import HTTPSConnection

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as connect_plainly

from qi_models.errors import LoadError
from qi_server.access import bind, require_key_beyond_loopback
from qi_server.client import Controller, connect
from qi_server.settings import ServerSettings
from tests.server.live import get, observe, raw_stream, scrape, serve, stock_client, until
from tests.server.test_controller import PATIENT, next_action


def make_certificate(folder, *options):
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=qi -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key, *(options or ["-nodes"])]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    return {"tls_cert": cert, "tls_key": key}


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_a_key_or_an_opt_out_is_needed(address, monkeypatch):
    monkeypatch.delattr(socket, "socket")  # Whatever happens, nothing is bound.
    with pytest.raises(LoadError, match="set QI_API_KEY, or pass --allow-unauthenticated"):
        bind(ServerSettings(host=address))
    require_key_beyond_loopback(address, ServerSettings(api_key="key"))
    require_key_beyond_loopback(address, ServerSettings(allow_unauthenticated=True))


def test_a_page_in_a_browser_cannot_connect_unless_its_origin_is_listed():
    with serve(allowed_origins=["https://console.example"]) as url:
        for origin in ("https://other.example", "null", url.replace("ws:", "http:")):
            with pytest.raises(InvalidStatus, match="403"):
                connect_plainly(url, origin=origin, proxy=None)
        with raw_stream(url, origin="https://console.example") as stream:
            assert stream.ask(0)["type"] == "chunk"
        assert scrape(url)["qi_errors_total", "origin"] == 3


def test_connections_are_limited_and_the_pages_are_not():
    with serve(max_connections=2) as url, stock_client(url) as first, ExitStack() as second:
        second.enter_context(raw_stream(url))
        with pytest.raises(InvalidStatus, match="503"), stock_client(url):
            pass
        assert get(url, "/readyz")[0] == 200
        assert scrape(url)["qi_errors_total", "too_many_connections"] == 1
        second.close()
        until(lambda: scrape(url)["qi_clients",] == 1)
        with stock_client(url) as third:
            assert all("actions" in client.infer(observe()) for client in (first, third))


def test_tls(tmp_path):
    files = make_certificate(tmp_path)
    trusted = files["tls_cert"]
    with serve(**files) as url:
        assert url.startswith("wss://")
        with (
            connect(url, ca_file=trusted) as client,
            Controller(url, ca_file=trusted, **PATIENT) as controller,
        ):
            assert (next_action(controller, observe()) == client.infer(observe())["actions"][0]).all()
        pages = HTTPSConnection(
            url.removeprefix("wss://"), context=ssl.create_default_context(cafile=trusted)
        )
        pages.request("GET", "/readyz")
        with pages.getresponse() as response:
            assert response.status == 200
        for untrusting in (connect(url), Controller(url, 50)):
            with pytest.raises(ssl.SSLCertVerificationError), untrusting:
                pass
        plain = url.replace("wss:", "ws:")
        with pytest.raises(ConnectionError), connect(plain):
            pass
        with pytest.raises(ValueError, match="not encrypted"), connect(plain, ca_file=trusted):
            pass


def test_tls_files_that_cannot_be_used(tmp_path):
    files = make_certificate(tmp_path, "-passout", "pass:secret")
    for settings, reason in [
        (files, "the TLS key is encrypted"),
        ({"tls_key": files["tls_key"]}, "tls_key needs tls_cert"),
        ({"tls_cert": files["tls_cert"]}, "cannot be read as a certificate and its key"),
        ({"tls_cert": tmp_path / "absent"}, "No such file"),
    ]:
        with pytest.raises(LoadError, match=reason):
            bind(ServerSettings(port=0, **settings))
