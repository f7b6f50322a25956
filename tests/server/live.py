"""What the tests of a live server share."""

from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection

from openpi_client.websocket_client_policy import WebsocketClientPolicy
from prometheus_client.parser import text_string_to_metric_families

from qi_server import Policy
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import ServerSettings

TOP, WRIST, STATE = "observation.images.top", "observation.images.wrist", "observation.state"


@cache
def load(family="pi05", preset=None):
    return Policy.load(f"random:{family}-tiny", preset=preset, device="cpu")


def serve(policy=None, **settings):
    return serving(policy or load(), ServerSettings(port=0, **settings))


def observe(seed=0):
    return sample_observation(load().metadata["inputs"], seed, frame=(48, 64)) | {"seed": seed}


@contextmanager
def stock_client(url, **options):
    client = WebsocketClientPolicy(url, **options)
    with client._ws:  # It has no method that closes it.
        yield client


def get(url, path):
    connection = HTTPConnection(url.removeprefix("ws://"), timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(url):
    """Each sample's value, under its name followed by its labels' values."""
    families = text_string_to_metric_families(get(url, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
