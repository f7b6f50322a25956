"""What all the clients share."""

import ssl
from os import PathLike

from websockets.uri import parse_uri

CaFile = str | PathLike[str] | None
"""The certificates to trust for wss://, in place of the system's."""


class Refused(RuntimeError):
    """The server answered with a reason instead of actions. The client stays usable."""


def headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Api-Key {api_key}"} if api_key else {}


def tls_context(url: str, ca_file: CaFile) -> ssl.SSLContext | None:
    if parse_uri(url).secure:
        return ssl.create_default_context(cafile=ca_file)
    if ca_file:
        raise ValueError(f"{url} is not encrypted; with ca_file, use wss://")
    return None
