"""`qi doctor`. Boards are stood in for by their files and programs."""

import os
from functools import partial

import pytest
import torch

from qi_server import doctor, sensors

ORIN = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64"


def program(path, output):
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("finding", "status", "remedy"),
    [
        (doctor.check_jetpack(ORIN), "ok", ""),
        (doctor.check_jetpack(ORIN.replace("R36", "R35")), "fail", "JetPack 6"),
        (doctor.check_jetpack(""), "warn", "JetPack 6"),
        (doctor.check_torch("2.10.0", "12.6", wants_gpu=True), "ok", ""),
        (doctor.check_torch("2.5.0a0+872d972e41.nv24.08", "12.6", wants_gpu=True), "fail", "2.10 or newer"),
        (doctor.check_torch("2.11.0+cpu", None, wants_gpu=True), "fail", "a CUDA build"),
        (doctor.check_torch("2.11.0+cpu", None, wants_gpu=False), "ok", ""),
        (*doctor.check_driver(("550.54", 12), "13.0"), "fail", "built for CUDA 12"),
        (*doctor.check_driver(("550.54", 12), "12.8"), "ok", ""),
        (doctor.check_gpu("Tesla T4", 75, 40), "fail", "Ampere"),
        (doctor.check_gpu("Orin", 87, 16), "ok", ""),
        (doctor.check_triton(None, "3.6.0"), "fail", "triton==3.6.0"),
        (doctor.check_triton("3.4.0", None), "fail", "triton>=3.5"),
        (doctor.check_triton("3.5.1", "3.6.0"), "warn", "triton==3.6.0"),
        (doctor.check_triton("3.5.1", None), "ok", ""),
        (doctor.check_memory(5 * 10**9), "warn", "stop other programs"),
        (doctor.check_memory(15 * 10**9), "ok", ""),
    ],
)
def test_each_fault_has_its_remedy(finding, status, remedy):
    assert (finding.status, bool(finding.remedy), remedy in finding.remedy) == (status, bool(remedy), True)


def test_the_compiler_and_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", program(tmp_path / "cc", ""))
    (tmp_path / "Python.h").touch()
    monkeypatch.setitem(doctor.sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert doctor.check_compiler().status == doctor.check_cache(tmp_path / "new").status == "ok"
    (tmp_path / "Python.h").unlink()
    assert "-dev" in doctor.check_compiler().remedy
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "install gcc" in doctor.check_compiler().remedy
    assert "TRITON_CACHE_DIR" in doctor.check_cache(tmp_path / "cc/inside").remedy


def test_ptxas_must_know_the_gpu(monkeypatch, tmp_path):
    assert doctor.check_ptxas(87).status == "ok"
    for targets, status in (("sm_101 sm_120", "fail"), ("sm_110 sm_110a", "ok")):
        for variable in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
            monkeypatch.setenv(variable, program(tmp_path / status, f"release 13.0 {targets}"))
        assert doctor.check_ptxas(110).status == status


def test_a_closed_device_names_its_group(monkeypatch, tmp_path):
    (node := tmp_path / "nvmap").touch()
    assert [finding.status for finding in doctor.check_nodes([node])] == ["ok"]
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(doctor, "_group", lambda path: "video")
    (finding,) = doctor.check_nodes([node])
    assert (finding.status, str(node) in finding.fact, "usermod -aG video" in finding.remedy) == (
        "fail",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("mode", "hertz", "status"), [("15W", 306_000_000, "warn"), ("MAXN_SUPER", 1_300_500_000, "ok")]
)
def test_a_jetson_whose_gpu_torch_cannot_use(qi, monkeypatch, tmp_path, mode, hertz, status):
    (clock := tmp_path / "devfreq/17000000.gpu").mkdir(parents=True)
    (clock / "cur_freq").write_text(f"{hertz}\n")
    (clock / "max_freq").write_text("1300500000\n")
    (tmp_path / "release").write_text(ORIN)
    program(tmp_path / "nvpmodel", f"NV Power Mode: {mode}\n0")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sensors, "JETSON_RELEASE", tmp_path / "release")
    monkeypatch.setattr(sensors, "jetson_sensors", partial(sensors.jetson_sensors, tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = qi("doctor", "--json")
    found = {finding["topic"]: finding["status"] for finding in result.facts}
    assert (result.exit_code, found["GPU"], found["power mode"], found["clock"]) == (
        1,
        "fail",
        status,
        status,
    )
    assert ("-> sudo jetson_clocks" in qi("doctor").stdout) == (status == "warn")


def test_this_machine_can_serve(qi):
    result = qi("doctor", "--json")
    assert result.exit_code == 0, result.stdout
    assert {"torch", "GPU", "memory"} <= {finding["topic"] for finding in result.facts}


@pytest.mark.gpu
def test_on_a_gpu_a_kernel_is_compiled_and_run(qi):
    found = {finding["topic"]: finding["status"] for finding in qi("doctor", "--json").facts}
    assert [found[topic] for topic in ("driver", "GPU", "Triton", "compiler", "ptxas", "kernel")] == [
        "ok"
    ] * 6
