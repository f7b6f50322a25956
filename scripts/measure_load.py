"""Measures the peak memory of starting a full-size pi0.5, and the time that the self-check adds.

    python -m scripts.measure_load write FOLDER
    python -m scripts.measure_load measure FOLDER [--preset NAME] [--weights-only]

`write` saves seeded bf16 weights as a LeRobot checkpoint. The peak is of resident host memory plus what torch
reserves on the GPU, sampled every millisecond, above what is in use after a tiny model has started and gone.
"""

import argparse
import json
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import save_file

from qi_models.interface import Options
from qi_models.pi.random import FULL, random_tensors
from qi_models.registry import open_model
from qi_server.backend import Backend
from qi_server.checks.kernels import StartupCheck
from qi_server.policy import Policy
from qi_server.settings import PolicySettings
from scripts.recordings import COMMITTED, WEIGHTS, restore_checkpoint


def write(folder: Path) -> None:
    restore_checkpoint(COMMITTED / "lerobot-pi05", folder)
    tensors, device = random_tensors(FULL), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    save_file(
        {name: tensors.read(name, device, torch.bfloat16).cpu() for name in tensors.shapes}, folder / WEIGHTS
    )


def measure(folder: Path, settings: PolicySettings, weights_only: bool) -> dict[str, Any]:
    Policy("random:pi05-tiny", PolicySettings(precision="bf16", tuning_seconds=0))
    torch.cuda.empty_cache()
    process, stage = psutil.Process(), ["Loading weights"]
    peaks: dict[str, int] = {}
    seconds: Counter[str] = Counter()

    def used() -> int:
        return process.memory_info().rss + torch.cuda.memory_reserved()

    def sample(before: int) -> None:
        while stage:
            for name in stage[:]:
                peaks[name] = max(peaks.get(name, 0), used() - before)
            time.sleep(0.001)

    def timed(method: str) -> Any:
        def run(*arguments: Any, original: Any = getattr(StartupCheck, method)) -> None:  # noqa: B008
            seconds["self_check_s"] -= time.perf_counter()
            original(*arguments)
            seconds["self_check_s"] += time.perf_counter()

        return patch.object(StartupCheck, method, run)

    threading.Thread(target=sample, args=(used(),), daemon=True).start()
    started = time.perf_counter()
    model = open_model(str(folder), Options.among(settings))
    if weights_only:
        model.build(Backend.choose(settings).ops)
    else:
        with timed("__init__"), timed("run"):
            Policy(model, settings, lambda name, *_: stage.__setitem__(0, name))
    stage.clear()
    weights = 2 * sum(torch.Size(shape).numel() for shape in FULL.shapes().values())
    ratios = {name: round(peak / weights, 3) for name, peak in peaks.items()}
    return {
        "weights_gb": weights / 1e9,
        "peak_over_weights": ratios,
        "start_s": time.perf_counter() - started,
        **seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "measure"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset")
    parser.add_argument("--weights-only", action="store_true", help="stop before the first inference")
    given = parser.parse_args()
    if given.action == "write":
        write(given.folder)
    else:
        settings = PolicySettings(preset=given.preset, precision="bf16", tuning_seconds=0)
        print(json.dumps(measure(given.folder, settings, given.weights_only)))


if __name__ == "__main__":
    main()
