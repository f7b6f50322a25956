"""Temperature, power, clocks and throttling: from sysfs on a Jetson, where NVML has none, else from NVML."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pynvml
import torch
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

log = logging.getLogger(__name__)

JETSON_RELEASE = Path("/etc/nv_tegra_release")


class Quantity(NamedTuple):
    name: str
    label: str
    help: str
    family: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily


TEMPERATURE = Quantity("qi_temperature_celsius", "sensor", "Temperature.")
POWER = Quantity("qi_power_watts", "rail", "Power drawn.")
CLOCK = Quantity("qi_clock_hertz", "clock", "Clock rate.")
MAX_CLOCK = Quantity("qi_max_clock_hertz", "clock", "The highest rate that the clock may take.")
MEMORY = Quantity("qi_gpu_used_bytes", "device", "GPU memory in use, by all programs.")
THROTTLED = Quantity("qi_throttled", "reason", "1 while clocks are held down.")
OVERCURRENT = Quantity("qi_overcurrent_events", "alarm", "Over-current throttling.", CounterMetricFamily)

Sensor = tuple[Quantity, str, Callable[[], float]]
"""What is measured, where, and how to read it."""

NVML_CLOCKS = {"gpu": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}
NVML_THROTTLING = {
    "power": pynvml.nvmlClocksEventReasonSwPowerCap,
    "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    "hardware": pynvml.nvmlClocksThrottleReasonHwSlowdown,
}
JETSON_CLOCKS = {"gpu": ("*.gpu", "gpu-gpc-0"), "memory": ("bwmgr",)}


class Sensors(Collector):
    """Each scrape finds the sensors anew, because some appear late in boot. One that fails is left out."""

    def __init__(self, find: Callable[[], Iterator[Sensor]]) -> None:
        self._find = find

    def collect(self) -> Iterator[Metric]:
        readings: dict[Quantity, dict[str, float]] = {}
        for quantity, place, read in self._find():
            with suppress(OSError, ValueError, pynvml.NVMLError):
                value = float(read())
                readings.setdefault(quantity, {})[place] = value
        for quantity, values in readings.items():
            family = quantity.family(quantity.name, quantity.help, labels=[quantity.label])
            for place, value in values.items():
                family.add_metric([place], value)
            yield family


def open_sensors(on_gpu: bool) -> Sensors | None:
    if JETSON_RELEASE.exists():
        return Sensors(jetson_sensors)
    if not on_gpu:
        return None
    try:
        pynvml.nvmlInit()
        # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
        return Sensors(partial(nvml_sensors, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")))
    except pynvml.NVMLError as error:
        log.warning("The metrics will lack temperature, power and clocks. NVML says: %s", error)
        return None


def nvml_sensors(gpu: object) -> Iterator[Sensor]:
    def hertz(query: Callable[[object, int], int], clock: int) -> float:
        return query(gpu, clock) * 1e6

    def throttled(reasons: int) -> bool:
        return bool(pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu) & reasons)

    yield TEMPERATURE, "gpu", lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)
    yield POWER, "gpu", lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1e3
    yield MEMORY, "gpu", lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    for name, clock in NVML_CLOCKS.items():
        yield CLOCK, name, partial(hertz, pynvml.nvmlDeviceGetClockInfo, clock)
        yield MAX_CLOCK, name, partial(hertz, pynvml.nvmlDeviceGetMaxClockInfo, clock)
    for name, reasons in NVML_THROTTLING.items():
        yield THROTTLED, name, partial(throttled, reasons)


def jetson_sensors(root: Path = Path("/sys/class")) -> Iterator[Sensor]:
    for name, zone in _named(root, "thermal/thermal_zone*/type"):
        yield TEMPERATURE, name.removesuffix("-thermal"), partial(_celsius, zone / "temp")
    for name, cooler in _named(root, "thermal/cooling_device*/type"):
        if "freq" in name:  # Fans and alerts are cooling devices too, but slow nothing.
            yield THROTTLED, name, partial(_is_on, cooler / "cur_state")
    for name, patterns in JETSON_CLOCKS.items():
        for clock in (path for pattern in patterns for path in root.glob(f"devfreq/{pattern}")):
            yield CLOCK, name, partial(_product, 1, clock / "cur_freq")
            yield MAX_CLOCK, name, partial(_product, 1, clock / "max_freq")
    for name, chip in _named(root, "hwmon/hwmon*/name"):
        yield from _chip_sensors(name, chip)


def _chip_sensors(name: str, chip: Path) -> Iterator[Sensor]:
    if name == "ina3221":
        for n in (1, 2, 3):
            watts = partial(_product, 1e-6, chip / f"in{n}_input", chip / f"curr{n}_input")
            yield from ((POWER, rail, watts) for rail, _ in _named(chip, f"in{n}_label") if rail != "NC")
    elif name == "ina238":
        yield POWER, name, partial(_product, 1e-6, chip / "power1_input")
    elif name == "soctherm_oc":
        for alarm in ("oc1", "oc2", "oc3"):
            yield OVERCURRENT, alarm, partial(_product, 1, chip / f"{alarm}_event_cnt")


def _named(root: Path, pattern: str) -> Iterator[tuple[str, Path]]:
    """Each matching file's text, and its folder. The numbers in the paths change from boot to boot."""
    for path in root.glob(pattern):
        with suppress(OSError, ValueError):
            yield _text(path), path.parent


def _text(path: Path) -> str:
    # A zone that is powered down answers EAGAIN, which Python's file objects do not raise.
    with path.open("rb", buffering=0) as file:
        return os.read(file.fileno(), 256).decode().strip()


def _product(scale: float, *paths: Path) -> float:
    for path in paths:
        scale *= int(_text(path))
    return scale


def _celsius(path: Path) -> float:
    if (celsius := _product(1e-3, path)) <= -256:
        raise ValueError("the zone is off")
    return celsius


def _is_on(path: Path) -> bool:
    return _product(1, path) > 0
