"""Latency and memory over time."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from loadtest.recording import Recording
from loadtest.report import MEMORY, chunks_of, latency_ms
from loadtest.robots import Outcome

COLUMNS = 300
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}


def plot(recording: Recording, path: Path) -> None:
    chunks, start = chunks_of(recording), recording.log["sent"].min()
    figure = Figure(figsize=(9, 5), layout="constrained")
    latency, memory = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    figure.suptitle("{family} in {precision} on {device}".format(**recording.metadata), parse_math=False)

    columns = np.array_split(chunks, min(COLUMNS, len(chunks)))
    times = [column["sent"].mean() - start for column in columns]
    for label, rank, color in (("slowest", 100, "lightsteelblue"), ("median", 50, "navy")):
        heights = [np.percentile(latency_ms(column), rank) for column in columns]
        latency.plot(times, heights, label=label, color=color, linewidth=1)
    if recording.plan.deadline_ms:
        latency.axhline(recording.plan.deadline_ms, color="gray", linestyle="--", label="deadline")
    if len(lost := recording.log["sent"][recording.log["outcome"] != Outcome.CHUNK]):
        latency.plot(lost - start, np.zeros(len(lost)), "|", color="crimson", label="no chunk")
    for fault in recording.faults:
        latency.axvline(fault["began"] - start, color="darkorange", linewidth=0.8)
        top = latency.get_xaxis_transform()
        latency.text(fault["began"] - start, 0.98, fault["name"], transform=top, rotation=90, va="top")
    latency.set(ylabel="round trip, ms", ylim=(0, None))
    latency.legend(**BESIDE)

    for name, metric in MEMORY.items():
        if points := [(s["began"] - start, s[metric] / 1e6) for s in recording.scrapes if s.get(metric)]:
            seconds, sizes = np.transpose(points)
            memory.plot(seconds, sizes - sizes[0], label=name.removesuffix("_mb").replace("_", " "))
    memory.set(xlabel="seconds", ylabel="growth, MB")
    memory.legend(**BESIDE)
    figure.savefig(path, dpi=100)
