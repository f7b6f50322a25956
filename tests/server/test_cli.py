"""The `qi` command, as a process of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from qi_server.cli import app
from tests.server.live import load, observe, stock_client

QI = (sys.executable, "-m", "qi_server")
TINY = "random:pi05-tiny"
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def qi(*arguments, program=QI):
    return subprocess.run([*program, *arguments], capture_output=True, text=True, env=os.environ | NO_GPU)


def assert_fails(result, reason):
    assert result.returncode == 1
    assert re.fullmatch(f"qi: .*{reason}.*\n", result.stderr)


def test_serve_shows_progress_listens_on_loopback_and_stops_cleanly(tmp_path):
    config = tmp_path / "qi.toml"
    config.write_text("port = 0")
    environment = os.environ | NO_GPU | {"QI_API_KEY": "s3cret"}
    with psutil.Popen(
        [*QI, "serve", TINY, "--config", config], stderr=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            log = "".join(server.stderr.readline() for _ in range(4))
            ready = re.search(r"random weights.*Loading weights.*Warming up.*Ready at (ws://\S+):", log, re.S)
            assert ready, log
            assert [c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"] == ["127.0.0.1"]
            with pytest.raises(Exception, match="401"), stock_client(ready[1]):
                pass
            # A monitor that only opens the port must not fill the log.
            socket.create_connection(server.net_connections()[0].laddr).close()
            with stock_client(ready[1], api_key="s3cret") as client:
                actions = client.infer(observe())["actions"]
                server.send_signal(signal.SIGTERM)
                assert server.wait(60) == 0
            np.testing.assert_array_equal(actions, load().infer(observe())["actions"])
            assert server.stderr.read() == ""
        finally:
            if server.is_running():
                server.kill()


def test_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_fails(qi("serve", TINY, "--port", str(port)), f"port {port}: Address already in use")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((TINY, "--device", "cuda"), "--device cuda .*need.* a GPU"),
        ((TINY, "--precision", "fp4"), "precision: .*'bf16'"),
        ((TINY, "--host", "a..b"), "cannot listen on a..b"),
        (("./nowhere",), "no such folder"),
    ],
)
def test_cannot_start(arguments, reason):
    assert_fails(qi("serve", *arguments, "--port", "0"), reason)


def test_unknown_setting(tmp_path):
    (tmp_path / "qi.toml").write_text("prot = 1")
    assert_fails(qi("serve", TINY, "--config", tmp_path / "qi.toml"), "'prot' is not a setting")


def test_damaged_checkpoint(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert_fails(qi("serve", tmp_path, "--port", "0"), "model.safetensors")


def test_too_little_memory():
    on_a_small_board = (
        "import psutil; memory = psutil.virtual_memory()._replace(available=5 * 10**9);"
        "psutil.virtual_memory = lambda: memory; from qi_server.cli import app; app()"
    )
    result = qi("serve", "random:pi05", "--port", "0", program=(sys.executable, "-c", on_a_small_board))
    assert_fails(result, r"too little memory: the model needs 1\d\.\d GB in fp32, and 5.0 GB are free")


def test_models():
    assert {"pi05", "pi0"} <= {family["name"] for family in json.loads(qi("models", "--json").stdout)}


@pytest.mark.parametrize("command", ["serve", "inspect", "verify", "bench"])
def test_each_command_passes_a_checkpoints_flags_to_its_family(command):
    result = CliRunner().invoke(app, [command, "random:pi05-tiny", "--prompt-format", "json"])
    assert result.exit_code == 1 and "--prompt-format is not for pi05" in result.output
