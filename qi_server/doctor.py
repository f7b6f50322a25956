"""`qi doctor`: what on this machine would stop or slow the GPU, each with its remedy."""

import getpass
import grp
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import pynvml
import torch

from qi_kernels.device import OLDEST_CAPABILITY, Gpu
from qi_kernels.ops import Ops
from qi_models.files import first_line
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_server import sensors
from qi_server.backend import WORKING_SHARE, Backend
from qi_server.policy import OLDEST_TORCH
from qi_server.settings import PolicySettings

OLDEST_TRITON, OLDEST_L4T = (3, 5), 36
NODES = ("nvidiactl", "nvidia-uvm", "nvidia[0-9]*")
JETSON_NODES = (*NODES, "nvmap", "nvhost-gpu", "nvhost-ctrl-gpu", "nvgpu/igpu0/ctrl", "dri/renderD*")
TORCH_BUILD = "on JetPack 6 from NVIDIA's Jetson wheel index; on JetPack 7 and desktops, the one for its CUDA"


class Finding(NamedTuple):
    status: Literal["ok", "warn", "fail"]
    topic: str
    fact: str
    remedy: str = ""


def examine() -> Iterator[Finding]:
    is_jetson, has_gpu = sensors.JETSON_RELEASE.exists(), torch.cuda.is_available()
    driver = driver_versions()
    nodes = [
        path for name in (JETSON_NODES if is_jetson else NODES) for path in sorted(Path("/dev").glob(name))
    ]
    yield Finding(
        "ok", "system", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )
    if is_jetson:
        yield check_jetpack(sensors.JETSON_RELEASE.read_text(errors="replace"))
    yield check_torch(torch.__version__, torch.version.cuda, wants_gpu=bool(is_jetson or driver or nodes))
    yield from check_driver(driver, torch.version.cuda)
    yield from check_nodes(nodes)
    if has_gpu:
        yield from _examine_gpu()
    elif is_jetson or driver or nodes:
        remedy = "mend the findings above; check CUDA_VISIBLE_DEVICES, and in a container the NVIDIA runtime"
        yield Finding("fail", "GPU", "there is one, and torch cannot use it", remedy)
    else:
        remedy = (
            "install NVIDIA's driver if there is a GPU; on a CPU a full-size model is too slow for a robot"
        )
        yield Finding("warn", "GPU", "none", remedy)
    if is_jetson:
        yield check_power_mode()
    if found := sensors.open_sensors(has_gpu):
        yield from check_clocks(found, is_jetson)
    yield check_memory(_free_bytes(has_gpu and not is_jetson))


def _examine_gpu() -> Iterator[Finding]:
    gpu = Gpu.current()
    findings = [check_gpu(gpu.name, gpu.capability, gpu.sms), check_triton(*_triton_versions())]
    findings += [
        check_compiler(),
        check_cache(Path(os.environ.get("TRITON_CACHE_DIR", "~/.triton")).expanduser()),
    ]
    if findings[1].status != "fail":
        findings.append(check_ptxas(gpu.capability))
    yield from findings
    if all(finding.status != "fail" for finding in findings):
        yield check_kernel()


def check_jetpack(release: str) -> Finding:
    match = re.search(r"R(\d+).*?REVISION: ([\d.]+)", release)
    if not match:
        return Finding("warn", "JetPack", "its release is unreadable", "check that it is JetPack 6 or 7")
    fact = f"Jetson Linux {match[1]}.{match[2]}"
    return _finding(int(match[1]) >= OLDEST_L4T, "JetPack", fact, "flash JetPack 6 or 7")


def check_torch(version: str, cuda: str | None, wants_gpu: bool) -> Finding:
    fact = f"{version}, built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    remedy = f"install a CUDA build of torch {'.'.join(map(str, OLDEST_TORCH))} or newer: {TORCH_BUILD}"
    return _finding(_release(version) >= OLDEST_TORCH and bool(cuda or not wants_gpu), "torch", fact, remedy)


def driver_versions() -> tuple[str, int] | None:
    """The driver's own, and the newest major CUDA that it runs."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    except pynvml.NVMLError:
        return None


def check_driver(driver: tuple[str, int] | None, cuda: str | None) -> Iterator[Finding]:
    if driver:
        version, newest = driver
        remedy = f"update the driver, or install a torch built for CUDA {newest}"
        yield _finding(
            not cuda or _release(cuda)[0] <= newest, "driver", f"{version}, for CUDA {newest}", remedy
        )


def check_nodes(nodes: list[Path]) -> Iterator[Finding]:
    closed = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
    if closed:
        groups = ",".join(sorted({_group(node) for node in closed} - {"root"}))
        remedy = f"sudo usermod -aG {groups} {getpass.getuser()}, then log in again"
        fact = f"no access to {', '.join(map(str, closed))}"
        yield Finding("fail", "permissions", fact, remedy if groups else "give them a group with a udev rule")
    elif nodes:
        yield Finding("ok", "permissions", f"{len(nodes)} device files can be opened")


def check_gpu(name: str, capability: int, sms: int) -> Finding:
    remedy = "the kernels need Ampere or newer; use --device cpu"
    return _finding(capability >= OLDEST_CAPABILITY, "GPU", f"{name}, sm_{capability}, {sms} SMs", remedy)


def check_triton(version: str | None, wanted: str | None) -> Finding:
    """`wanted` is the version that torch asks for, if it does."""
    remedy = f"pip install 'triton{f'=={wanted}' if wanted else '>=' + '.'.join(map(str, OLDEST_TRITON))}'"
    if not version or _release(version) < OLDEST_TRITON:
        return Finding("fail", "Triton", f"{version} is too old" if version else "not installed", remedy)
    if wanted and _release(version) != _release(wanted):
        return Finding("warn", "Triton", f"{version}, and torch asks for {wanted}", remedy)
    return Finding("ok", "Triton", version)


def check_compiler() -> Finding:
    """Triton builds its launchers with these."""
    compiler = next(
        filter(None, map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])), None
    )
    if not compiler:
        return Finding("fail", "compiler", "no C compiler", "sudo apt install gcc, or set CC")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        remedy = f"sudo apt install python{sysconfig.get_python_version()}-dev"
        return Finding("fail", "compiler", "Python's headers are missing", remedy)
    return Finding("ok", "compiler", compiler)


def check_cache(folder: Path) -> Finding:
    remedy = "set TRITON_CACHE_DIR to a folder that is writable and not mounted noexec"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("fail", "cache", f"{folder}: {error.strerror}", remedy)
    return _finding(not os.statvfs(folder).f_flag & os.ST_NOEXEC, "cache", str(folder), remedy)


def check_ptxas(capability: int) -> Finding:
    remedy = "set TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH to /usr/local/cuda/bin/ptxas"
    try:
        knobs = import_module("triton.knobs").nvidia
        # From Triton 3.6 on, Blackwell has an assembler of its own.
        tool = getattr(knobs, "ptxas_blackwell", knobs.ptxas) if capability >= 100 else knobs.ptxas
        knows = re.search(rf"sm_{capability}\b", _output(tool.path, "--help"))
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        return Finding("fail", "ptxas", first_line(error), remedy)
    fact = f"{tool.version} {'knows' if knows else 'does not know'} sm_{capability}: {tool.path}"
    return _finding(bool(knows), "ptxas", fact, remedy)


def check_kernel() -> Finding:
    remedy = f"install the torch that is built for this GPU: {TORCH_BUILD}"
    try:
        backend = Backend.choose(PolicySettings())
        device, dtype = backend.ops.device, backend.ops.dtype
        with backend.active():
            # Small whole numbers, whose products are exact.
            x, matrix = (
                torch.randint(-1, 2, shape, device=device).to(dtype) for shape in ((1, 64, 128), (128, 128))
            )
            tuned, plain = (ops.linear(x, ops.pack(matrix)) for ops in (backend.ops, Ops(device, dtype)))
            is_right = torch.equal(tuned, plain)
    except Exception as error:  # Whatever the compiler or the driver raises is the finding.
        return Finding("fail", "kernel", first_line(error), remedy)
    return _finding(
        is_right,
        "kernel",
        f"one compiled, ran and gave the {'right' if is_right else 'wrong'} result",
        remedy,
    )


def check_power_mode() -> Finding:
    remedy = "for the lowest latency, pick MAXN with sudo nvpmodel -m N; /etc/nvpmodel.conf lists the modes"
    with suppress(OSError, subprocess.SubprocessError):
        if mode := re.search(r"Power Mode: *(\S+)", _output("nvpmodel", "-q")):
            return _finding(mode[1].startswith("MAXN"), "power mode", mode[1], remedy, "warn")
    return Finding("warn", "power mode", "nvpmodel does not tell", remedy)


def check_clocks(found: sensors.Sensors, is_jetson: bool) -> Iterator[Finding]:
    readings = {
        family.name: {next(iter(sample.labels.values())): sample.value for sample in family.samples}
        for family in found.collect()
    }
    now, most = (readings.get(quantity.name, {}) for quantity in (sensors.CLOCK, sensors.MAX_CLOCK))
    for name in sorted(now.keys() & most.keys()):
        # A desktop card is back at full speed within a call; a Jetson's governor is not.
        fact = f"{name} at {now[name] / 1e6:.0f} of {most[name] / 1e6:.0f} MHz"
        remedy = "sudo jetson_clocks, after each boot"
        yield _finding(not is_jetson or now[name] >= most[name], "clock", fact, remedy, "warn")
    if reasons := [reason for reason, is_on in readings.get(sensors.THROTTLED.name, {}).items() if is_on]:
        yield Finding("warn", "throttling", ", ".join(reasons), "check the fan and the power supply")


def check_memory(free: int) -> Finding:
    needed = open_model("random:pi05", Options()).parameters * torch.bfloat16.itemsize * (1 + WORKING_SHARE)
    fact = f"{free / 1e9:.1f} GB free; pi0.5 in bf16 needs {needed / 1e9:.1f} GB"
    return _finding(free >= needed, "memory", fact, "stop other programs, such as the desktop", "warn")


def _finding(
    is_fine: bool, topic: str, fact: str, remedy: str, otherwise: Literal["warn", "fail"] = "fail"
) -> Finding:
    return Finding("ok", topic, fact) if is_fine else Finding(otherwise, topic, fact, remedy)


def _free_bytes(on_card: bool) -> int:
    if not on_card:
        return psutil.virtual_memory().available
    with suppress(RuntimeError):  # A full card cannot even be asked.
        return torch.cuda.mem_get_info()[0]
    return 0


def _triton_versions() -> tuple[str | None, str | None]:
    pins = (re.match(r"triton *[=~]= *([\d.]+)", need) for need in metadata.requires("torch") or ())
    wanted = next((pin[1] for pin in pins if pin), None)
    try:
        return import_module("triton").__version__, wanted
    except ImportError:
        return None, wanted


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _group(path: Path) -> str:
    number = path.stat().st_gid
    with suppress(KeyError):
        return grp.getgrgid(number).gr_name
    return str(number)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
