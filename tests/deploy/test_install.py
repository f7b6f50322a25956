"""The install script, on a staged root whose "board" has this environment's torch. It needs no network."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch

from tests.server.notifications import notify_socket

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("systemd-sysusers"), reason="needs root and systemd"
)


def make_board(root, l4t):
    (root / "etc").mkdir()
    (root / "etc/nv_tegra_release").write_text(f"# R{l4t} (release), REVISION: 4.3, BOARD: generic\n")
    (root / "usr/local/cuda/bin").mkdir(parents=True)
    (root / "usr/local/cuda/bin/ptxas").touch(0o755)


def install(root):
    """The only package on offer is a newer torch."""
    with zipfile.ZipFile(root / "torch-99-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch-99.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 99\n")
        wheel.writestr("torch-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("torch-99.dist-info/RECORD", "")
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(root),
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards.
    }
    return subprocess.run(
        [CHECKOUT / "deploy/install", root], env=environment, capture_output=True, text=True
    )


def start_as_the_unit_says(root, notify):
    unit = (root / "etc/systemd/system/qi.service").read_text()
    lines = [word for line in re.findall("^Environment=(.*)", unit, re.M) for word in line.split()]
    for name in re.findall("^EnvironmentFile=-?/(.*)", unit, re.M):
        lines += re.findall(r"^\w+=.*", (root / name).read_text(), re.M)
    environment = dict(line.replace("=/", f"={root}/").split("=", 1) for line in lines)
    command = f" {re.search('^ExecStart=(.*)', unit, re.M)[1]}".replace(" /", f" {root}/")
    arguments = shlex.split(command.replace("${MODEL}", environment["MODEL"]))
    return subprocess.Popen(arguments, env=environment | {"NOTIFY_SOCKET": notify}, cwd=root / "var/lib/qi")


def test_installing_twice_keeps_torch_and_the_settings_and_serves(tmp_path):
    make_board(tmp_path, l4t=36)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "opt/qi"], check=True)
    without_torch = install(tmp_path)
    assert without_torch.returncode == 1
    assert "needs torch 2.10 or newer" in without_torch.stderr

    (packages,) = tmp_path.glob("opt/qi/lib/*/site-packages")
    (packages / "board.pth").write_text(sysconfig.get_path("purelib"))
    first = install(tmp_path)
    assert first.returncode == 0, first.stderr
    settings, secrets = tmp_path / "etc/qi/qi.toml", tmp_path / "etc/qi/qi.env"
    assert secrets.stat().st_mode & 0o077 == 0
    settings.write_text('port = 0\ndevice = "cpu"\n' + settings.read_text())
    secrets.write_text(secrets.read_text().replace("MODEL=", "MODEL=random:pi05-tiny"))
    before = {path: path.read_bytes() for path in (tmp_path / "etc").rglob("*") if path.is_file()}

    second = install(tmp_path)
    assert second.returncode == 0, second.stderr
    assert {path: path.read_bytes() for path in before} == before
    assert re.findall(r"^(\w+):.*:qi$", (tmp_path / "etc/group").read_text(), re.M) == ["video", "render"]
    assert "TRITON_PTXAS_BLACKWELL_PATH=/usr/local/cuda" in (tmp_path / "opt/qi/board.env").read_text()
    where = "import qi_server, torch; print(qi_server.__file__, torch.__file__)"
    found = subprocess.check_output([tmp_path / "opt/qi/bin/python", "-Ic", where], text=True)
    assert found.split() == [str(packages / "qi_server/__init__.py"), torch.__file__]
    assert not list(packages.glob("torch*"))

    with notify_socket() as (address, messages), start_as_the_unit_says(tmp_path, address) as server:
        try:
            while "READY" not in messages.get(timeout=120):
                pass
        finally:
            server.terminate()
    assert server.returncode == 0


def test_jetpack_5_is_refused_before_anything_is_written(tmp_path):
    make_board(tmp_path, l4t=35)
    refusal = install(tmp_path)
    assert refusal.returncode == 1
    assert "JetPack 6" in refusal.stderr
    assert not (tmp_path / "opt").exists()
