"""Who may connect, and how: the address, the key and TLS."""

import hmac
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from qi_models.errors import LoadError
from qi_server.settings import ServerSettings

DEAD_PEER_MS = 30_000
CLOSE_SECONDS = 0.5
"""For each transport's last replies to leave."""
WEBSOCKET = "websocket"


class Port(NamedTuple):
    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def address(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"[{host}]:{port}" if self.socket.family == socket.AF_INET6 else f"{host}:{port}"

    @property
    def url(self) -> str:
        return f"{'wss' if self.tls else 'ws'}://{self.address}"

    def release(self) -> str:
        """Gives the address up, for a library that binds a socket of its own."""
        with self.socket:
            return self.address


@contextmanager
def port_errors(host: str, number: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"cannot listen on {host} port {number}: {getattr(error, 'strerror', error)}"
        ) from error


def bind(settings: ServerSettings) -> dict[str, Port]:
    """Done before loading, so that a busy port is found at once. Nothing listens until the model is ready."""
    tls, numbers = _tls_context(settings), {WEBSOCKET: settings.port} | settings.other_ports
    for name, number in numbers.items():
        if number and list(numbers.values()).count(number) > 1:
            raise LoadError(f"port {number} is given to several transports; each needs its own")
        if tls and name in ("lerobot", "groot"):
            raise LoadError(f"{name}_port: that client cannot speak TLS, and tls_cert asks for it")
    if "lerobot" in numbers and settings.api_key and not settings.allow_unauthenticated:
        raise LoadError(
            "lerobot_port: that client cannot send the key; to let it in, pass --allow-unauthenticated"
        )
    return {name: Port(_bind(number, settings), tls) for name, number in numbers.items()}


def _bind(number: int, settings: ServerSettings) -> socket.socket:
    with port_errors(settings.host, number):
        # IPv4 first: it is what a client given `localhost` or openpi's default address tries.
        family, kind, _, _, address = min(socket.getaddrinfo(settings.host, number, type=socket.SOCK_STREAM))
        require_key_beyond_loopback(str(address[0]), settings)
        bound = socket.socket(family, kind, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # A robot that lost power acknowledges no ping, yet would keep its connection for 15 minutes.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_PEER_MS)
        bound.bind(address)
    return bound


def require_key_beyond_loopback(address: str, settings: ServerSettings) -> None:
    if not (ipaddress.ip_address(address).is_loopback or settings.api_key or settings.allow_unauthenticated):
        raise LoadError(
            f"anyone who can reach {settings.host} could use this server; "
            "set QI_API_KEY, or pass --allow-unauthenticated"
        )


def has_key(authorizations: list[str], settings: ServerSettings) -> bool:
    if not settings.api_key:
        return True
    key = settings.api_key.get_secret_value()
    accepted = [f"{scheme} {key}".encode() for scheme in ("Api-Key", "Bearer")]
    given = [value.encode(errors="surrogateescape") for value in authorizations]
    return any(hmac.compare_digest(value, expected) for value in given for expected in accepted)


def _tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise LoadError("tls_key needs tls_cert")
        return None

    def refuse_password() -> NoReturn:
        raise LoadError("the TLS key is encrypted, and a daemon has nobody to ask for its password")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, refuse_password)
    except OSError as error:
        raise LoadError(
            f"{settings.tls_cert} and {settings.tls_key or 'the key in it'} cannot be read as "
            f"a certificate and its key in PEM: {error.strerror}"
        ) from error
    return context
