"""Buckets and the hub, each as a server on this machine that speaks the real one's protocol."""

import base64
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c
import pytest
from huggingface_hub import constants, hf_api

from qi_models import buckets, sources
from qi_models.errors import LoadError
from qi_models.sources import fetch_checkpoint
from scripts.recordings import TOKENIZER
from tests.models.checks import assert_as_recorded, assert_refused


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((unquote(self.path), dict(self.headers)))
        self.answer(url.path, dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def send(self, status, content=b"", headers=(), cut=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


class Bucket(Handler):
    """Cloud Storage's JSON API, with five objects to a page."""

    def answer(self, path, query):
        server, (bucket, _, name) = self.server, path.removeprefix("/storage/v1/b/").partition("/o")
        objects = {
            key.removeprefix(f"{bucket}/"): data
            for key, data in sorted(server.files.items())
            if key.startswith(f"{bucket}/")
        }
        name = unquote(name.removeprefix("/"))
        if bucket == "private" or (bucket == "big_vision" and not name):
            return self.send(401)
        if not name:
            names = [key for key in objects if key.startswith(query.get("prefix", ""))]
            start = int(query.get("pageToken", 0))
            page = {"items": [self.describe(key, objects[key]) for key in names[start : start + 5]]}
            more = {"nextPageToken": str(start + 5)} if names[start + 5 :] else {}
            return self.send(200, page | more if names else {})
        if name not in objects:
            return self.send(404)
        if query.get("alt") != "media":
            return self.send(200, self.describe(name, objects[name]))
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-")) if server.ranges else 0
        data = server.spoil(objects[name])[start:]
        return self.send(206 if server.ranges else 200, data, cut=server.cut(start))

    def describe(self, name, data):
        checksum = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
        return {
            "name": name,
            "size": str(len(data)),
            "generation": str(google_crc32c.value(data)),
            "crc32c": checksum,
        }


class Hub(Handler):
    """`files` has a map of files for each repository and revision."""

    def answer(self, path, query):
        owner, name, *rest = unquote(path).removeprefix("/api/models").strip("/").split("/", 4)
        kind, revision, file = [*rest, None, None, None][:3]
        commits = {hashlib.sha1(repr(key).encode()).hexdigest(): key for key in self.server.files}
        for commit, key in commits.items():
            if revision == commit or key == (f"{owner}/{name}", revision or "main"):
                break
        else:
            return self.send(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files[key]
        if kind == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}
            return self.send(200, files[file], headers)
        if kind == "tree":
            rows = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": "0" * 40} for file in files
            ]
            return self.send(200, rows)
        return self.send(
            200, {"id": key[0], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        )


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Both addresses lead to the mock, so that no test can reach the real ones."""
    servers = []

    def start(handler):
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.files, server.requests, server.ranges = {}, [], True
        server.cut, server.spoil = lambda start: None, lambda data: data
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def contents(folder, prefix=""):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def forbid_network(monkeypatch):
    def connect(*_):
        pytest.fail("the network was asked")

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", connect)


def test_a_jax_checkpoint_and_its_tokenizer_come_from_buckets_and_then_from_the_cache(
    serve, checkpoint, monkeypatch
):
    bucket, saved = serve(Bucket), checkpoint("openpi-jax-pi05")
    shutil.rmtree(saved.folder / "tokenizer")
    bucket.files = contents(saved.folder, "lab/runs/pi05/") | {
        "big_vision/paligemma_tokenizer.model": (TOKENIZER / "tokenizer.model").read_bytes(),
        "lab/runs/pi05/train_state/adam": b"large",
        "lab/runs/pi05_other/params/_METADATA": b"other",
        "lab/runs/pi05/params/": b"",
        "lab/runs/pi05/params/commit success #1.txt": b"",
    }
    saved.folder = "gs://lab/runs/pi05/"
    assert_as_recorded(saved)
    assert not [path for path, _ in bucket.requests if "adam" in path or "other" in path]
    assert not [headers for _, headers in bucket.requests if "Authorization" in headers]
    forbid_network(monkeypatch)
    assert_as_recorded(saved)


DATA = bytes(range(256)) * 40


@pytest.fixture
def bucket(serve):
    server = serve(Bucket)
    server.files = {"lab/run/weights": DATA}
    return server


def starts(bucket):
    return [headers["Range"] for _, headers in bucket.requests if "Range" in headers]


def test_a_broken_connection_is_resumed(bucket, tmp_path):
    bucket.cut = lambda start: 4000
    assert (fetch_checkpoint("gs://lab/run", tmp_path) / "weights").read_bytes() == DATA
    assert starts(bucket) == ["bytes=0-", "bytes=4000-", "bytes=8000-"]


@pytest.mark.parametrize(
    ("later", "ranges", "start"),
    [(DATA, True, 3000), (DATA, False, 3000), (DATA[::-1], True, 0)],
    ids=range(3),
)
def test_a_later_start_resumes_unless_the_object_changed(bucket, tmp_path, later, ranges, start):
    bucket.cut = lambda start: 0 if start else 3000
    with pytest.raises(LoadError, match=r"weights stopped at byte 3000 of 10240.*resumes"):
        fetch_checkpoint("gs://lab/run", tmp_path)
    bucket.files["lab/run/weights"], bucket.cut, bucket.ranges = later, lambda start: None, ranges
    assert (fetch_checkpoint("gs://lab/run", tmp_path) / "weights").read_bytes() == later
    assert starts(bucket)[2:] == [f"bytes={start}-"]


def test_a_damaged_download_is_not_kept(bucket, tmp_path):
    bucket.spoil = lambda data: b"x" + data[1:]
    with pytest.raises(LoadError, match="run/weights arrived damaged"):
        fetch_checkpoint("gs://lab/run", tmp_path)
    bucket.spoil = lambda data: data
    assert (fetch_checkpoint("gs://lab/run", tmp_path) / "weights").read_bytes() == DATA


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("gs://lab/ru", "does not exist"),
        ("gs://private/run", "401.*only public buckets"),
        ("gs://lab/run/weights", "is a file"),
        ("gs://lab/../run", "cannot be stored"),
        ("gs://lab/odd", "cannot be stored"),
        ("gs://", "cannot be stored"),
    ],
)
def test_an_address_that_is_no_checkpoint(bucket, tmp_path, address, cause):
    bucket.files["lab/odd/../../outside"] = b"x"
    with pytest.raises(LoadError, match=cause):
        fetch_checkpoint(address, tmp_path)


def test_too_little_disk_is_refused_before_the_download(bucket, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    with pytest.raises(LoadError, match=r"needs .* GB are free"):
        fetch_checkpoint("gs://lab/run", tmp_path)
    assert not starts(bucket)


@pytest.mark.parametrize("name", ["gs://lab/run", "lab/run"])
def test_offline_and_not_cached_is_an_error_at_once(tmp_path, monkeypatch, name):
    forbid_network(monkeypatch)
    with pytest.raises(LoadError, match="HF_HUB_OFFLINE"):
        fetch_checkpoint(name, tmp_path)


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-pi05-lora", "openpi-jax-pi05"])
def test_a_folder_needs_no_network(serve, checkpoint, monkeypatch, name):
    serve(Hub)
    forbid_network(monkeypatch)
    assert_as_recorded(checkpoint(name))


def test_hub_revisions_folders_and_an_adapters_base_then_the_same_from_the_cache(
    serve, checkpoint, monkeypatch
):
    hub, names = serve(Hub), ("lerobot-pi0", "lerobot-pi05", "lerobot-pi05-lora", "openpi-jax-pi05")
    main, tagged, adapter, jax = map(checkpoint, names)
    with adapter.json("adapter_config.json") as config:
        config |= {"base_model_name_or_path": "lab/arm", "revision": "v1.0"}
    hub.files = {
        ("lab/arm", "main"): contents(main.folder) | {"checkpoints/1/model.safetensors": b"old"},
        ("lab/arm", "v1.0"): contents(tagged.folder),
        ("lab/adapter", "main"): contents(adapter.folder),
        ("lab/runs", "main"): contents(jax.folder, "pi05/2999/") | {"pi05/999/params/_METADATA": b"old"},
    }
    main.folder, tagged.folder, adapter.folder, jax.folder = (
        "lab/arm",
        "lab/arm@v1.0",
        "lab/adapter",
        "lab/runs/pi05/2999",
    )
    for saved in (adapter, main, tagged, jax):
        assert_as_recorded(saved)
    assert not [path for path, _ in hub.requests if "checkpoints/1" in path or "/999/" in path]
    with pytest.raises(LoadError, match=r"lab/arm@v2 .*404"):
        fetch_checkpoint("lab/arm@v2", main.cache)
    forbid_network(monkeypatch)
    for saved in (adapter, main, tagged, jax):
        assert_as_recorded(saved)


@pytest.mark.parametrize(("name", "handler"), [("lerobot-pi05", Hub), ("openpi-pi05", Bucket)])
def test_a_tokenizer_that_cannot_be_had_is_named(serve, checkpoint, name, handler):
    serve(handler)
    saved = checkpoint(name)
    shutil.rmtree(saved.folder / "tokenizer")
    assert_refused(saved, "tokenizer/tokenizer...paligemma...--tokenizer PATH")


class Silent(Handler):
    def answer(self, path, query):
        self.rfile.read(1)  # Until the client gives up.


@pytest.mark.parametrize("name", ["lerobot-pi05", "openpi-pi05"])
def test_a_network_that_never_answers_is_tried_once(serve, checkpoint, monkeypatch, name):
    monkeypatch.setattr(sources, "HUB_TIMEOUT", 0.2)
    monkeypatch.setattr(buckets, "LIST_TIMEOUT", 0.2)
    server, saved = serve(Silent), checkpoint(name)
    shutil.rmtree(saved.folder / "tokenizer")
    assert_refused(saved, "timed out...--tokenizer PATH")
    saved.folder = "lab/run" if "lerobot" in name else "gs://lab/run"
    assert_refused(saved, "lab/run...timed out")
    assert len(server.requests) == 2


def test_lerobots_training_folder_stands_for_its_model(checkpoint, tmp_path):
    saved = checkpoint("lerobot-pi0")
    saved.folder = shutil.move(saved.folder, tmp_path / "pretrained_model").parent
    assert_as_recorded(saved)
