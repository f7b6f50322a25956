"""The unit, as systemd's own analyser sees it. No test runs it under a service manager."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNIT = Path(__file__).parents[2] / "systemd/qi.service"
pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


def analyze(folder, text, *arguments):
    (folder / UNIT.name).write_text(text.replace("/opt/qi/bin", str(Path(sys.executable).parent)))
    return subprocess.run(["systemd-analyze", *arguments, folder / UNIT.name], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "damage"),
    [
        (["verify", "--recursive-errors=no"], ("ProtectHome=", "ProtectHouse=")),
        (["security", "--offline=true", "--threshold=30"], ("CapabilityBoundingSet=\n", "")),
    ],
)
def test_the_unit_passes_and_a_damaged_one_does_not(tmp_path, arguments, damage):
    sound = analyze(tmp_path, UNIT.read_text(), *arguments)
    assert sound.returncode == 0, sound.stdout + sound.stderr
    assert analyze(tmp_path, UNIT.read_text().replace(*damage), *arguments).returncode != 0


def test_nothing_hides_the_gpu():
    options = {line.partition("=")[0] for line in UNIT.read_text().splitlines()}
    assert {"User", "SupplementaryGroups"} <= options
    assert not options & {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "ProcSubset"}
