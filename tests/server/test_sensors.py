"""The sysfs trees follow jetson_stats and the kernel's hwmon manual. None was copied from a board."""

from functools import partial

import pytest

from qi_server import sensors
from qi_server.sensors import Sensors, jetson_sensors, open_sensors

ORIN = {
    "thermal/thermal_zone0": {"type": "gpu-thermal", "temp": 48500},
    "thermal/thermal_zone1": {"type": "cv0-thermal", "temp": -256000},
    "thermal/thermal_zone2": {"type": "cv1-thermal", "temp": ""},
    "thermal/thermal_zone3": {"type": "cv2-thermal"},
    "thermal/thermal_zone8": {"type": "tj-thermal", "temp": 51000},
    "thermal/cooling_device0": {"type": "cpufreq-cpu0", "cur_state": 0},
    "thermal/cooling_device1": {"type": "devfreq-17000000.gpu", "cur_state": 3},
    "thermal/cooling_device2": {"type": "pwm-fan", "cur_state": 2},
    "devfreq/17000000.gpu": {"cur_freq": 306000000, "max_freq": 1300500000},
    "devfreq/15340000.vic": {"cur_freq": 1, "max_freq": 2},
    "hwmon/hwmon1": {"name": "ina3221", "in1_label": "VDD_GPU_SOC", "in1_input": 20000, "curr1_input": 1500}
    | {"in2_label": "NC", "in2_input": 0, "curr2_input": 0, "in7_label": "sum of shunt voltages"},
    "hwmon/hwmon3": {"name": "soctherm_oc", "oc1_event_cnt": 0, "oc3_event_cnt": 17},
}
THOR = {
    "devfreq/gpu-gpc-0": {"cur_freq": 1386000000, "max_freq": 1575000000},
    "devfreq/bwmgr": {"cur_freq": 4266000000},
    "hwmon/hwmon5": {"name": "ina238", "power1_input": 95000000},
}


def write_tree(root, tree):
    for folder, files in tree.items():
        (root / folder).mkdir(parents=True)
        for name, text in files.items():
            (root / folder / name).write_text(f"{text}\n")


def read(collector):
    return {(s.name, *s.labels.values()): s.value for family in collector.collect() for s in family.samples}


def test_orin(tmp_path):
    write_tree(tmp_path, ORIN)
    assert read(Sensors(partial(jetson_sensors, tmp_path))) == pytest.approx(
        {
            ("qi_temperature_celsius", "gpu"): 48.5,
            ("qi_temperature_celsius", "tj"): 51,
            ("qi_throttled", "cpufreq-cpu0"): 0,
            ("qi_throttled", "devfreq-17000000.gpu"): 1,
            ("qi_clock_hertz", "gpu"): 306e6,
            ("qi_max_clock_hertz", "gpu"): 1300.5e6,
            ("qi_power_watts", "VDD_GPU_SOC"): 30,
            ("qi_overcurrent_events_total", "oc1"): 0,
            ("qi_overcurrent_events_total", "oc3"): 17,
        }
    )


def test_thor_whose_sensors_appear_late(tmp_path):
    board = Sensors(partial(jetson_sensors, tmp_path))
    assert read(board) == {}
    write_tree(tmp_path, THOR)
    assert read(board) == pytest.approx(
        {
            ("qi_clock_hertz", "gpu"): 1386e6,
            ("qi_max_clock_hertz", "gpu"): 1575e6,
            ("qi_clock_hertz", "memory"): 4266e6,
            ("qi_power_watts", "ina238"): 95,
        }
    )


def test_serving_goes_on_without_nvml(monkeypatch, tmp_path, caplog):
    def missing():
        raise sensors.pynvml.NVMLError(sensors.pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(sensors, "JETSON_RELEASE", tmp_path / "absent")
    monkeypatch.setattr(sensors.pynvml, "nvmlInit", missing)
    assert open_sensors(on_gpu=True) is None
    assert "Not Found" in caplog.text


@pytest.mark.gpu
def test_this_gpu():
    readings = read(open_sensors(on_gpu=True))
    assert 0 < readings["qi_temperature_celsius", "gpu"] < 110
    assert 1e7 < readings["qi_clock_hertz", "gpu"] <= readings["qi_max_clock_hertz", "gpu"] < 1e10
    assert any(0 < value < 2000 for (name, _), value in readings.items() if name == "qi_power_watts")
    assert {value for (name, _), value in readings.items() if name == "qi_throttled"} in ({0}, {1}, {0, 1})
