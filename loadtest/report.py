"""From a recording to figures."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadtest.recording import Recording
from loadtest.robots import STAGES, Outcome

FORMAT = 1
PERCENTILES = {"p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}
WARM_UP_SHARE = 0.01
MEMORY = {
    "resident_mb": "process_resident_memory_bytes",
    "anonymous_mb": "qi_anonymous_memory_bytes",
    "gpu_reserved_mb": "qi_gpu_memory_bytes",
    "gpu_used_mb": "qi_gpu_used_bytes gpu",
}


def latency_ms(rows: NDArray[Any]) -> NDArray[np.float64]:
    return 1e3 * (rows["answered"] - rows["sent"])


def chunks_of(recording: Recording) -> NDArray[Any]:
    log = recording.log[recording.log["outcome"] == Outcome.CHUNK]
    return log[np.argsort(log["sent"])]


def summarize(recording: Recording, control_hz: float) -> dict[str, Any]:
    log, plan, chunks = recording.log, recording.plan, chunks_of(recording)
    outcomes = {kind.name.lower(): int((log["outcome"] == kind).sum()) for kind in list(Outcome)[1:]}
    # From when it was due, so that a sender held up by the server does not hide the delay.
    in_time = 1e3 * (chunks["answered"] - chunks["due"]) <= (plan.deadline_ms or np.inf)
    missed = len(log) - int(in_time.sum())
    faults_passed = not any(fault["failure"] for fault in recording.faults)
    result = {
        "format": FORMAT,
        "passed": bool(len(chunks)) and not (missed or recording.errors) and faults_passed,
        "plan": asdict(plan),
        "model": {key: value for key, value in recording.metadata.items() if np.isscalar(value)},
        "sent": len(log),
        "outcomes": outcomes,
        "missed": missed,
        "chunks_by_robot": np.bincount(chunks["robot"], minlength=plan.robots).tolist(),
        "errors": recording.errors,
        "faults": recording.faults,
    }
    if not len(chunks):
        return result
    latency, scraped = latency_ms(chunks), _met_a_scrape(chunks, recording.scrapes)
    start = chunks["sent"][0]
    return result | {
        "seconds": chunks["answered"].max() - start,
        "latency_ms": _percentiles(latency),
        "latency_during_scrapes_ms": _percentiles(latency[scraped]),
        "send_lag_ms": _percentiles(1e3 * (log["sent"] - log["due"])),
        "server_ms": {name.removesuffix("_ms"): _percentiles(chunks[name]) for name in STAGES},
        "batches": _batches(recording.scrapes),
        "memory": _memory(recording, warm=chunks["sent"][int(WARM_UP_SHARE * len(chunks))]),
        "tenths": [_pace(part, recording) for part in np.array_split(chunks, 10) if len(part)],
        "roofline": list(roofline(float(np.median(latency)), recording.metadata["horizon"], control_hz)),
        "slowest": [
            {"at_s": chunks["sent"][row] - start, "latency_ms": latency[row], "scrape": bool(scraped[row])}
            | {name: float(chunks[name][row]) for name in STAGES if np.isfinite(chunks[name][row])}
            for row in np.argsort(-latency)[:20]
        ],
        "last_scrape": {
            name: value
            for scrape in recording.scrapes[-1:]
            for name, value in scrape.items()
            if np.isfinite(value)
        },
    }


def roofline(inference_ms: float, horizon: int, control_hz: float) -> Iterator[dict[str, float]]:
    """The share of the loop spent acting, by how many of a chunk's actions the robot plays."""
    for played in sorted({1, max(1, horizon // 2), horizon}):
        x = 1e3 * played / control_hz / inference_ms
        yield {
            "control_hz": control_hz,
            "played": played,
            "x": x,
            "in_turn": x / (1 + x),
            "overlapped": min(x, 1),
        }


def describe(result: Mapping[str, Any]) -> Iterator[str]:
    def figures(values: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {round(value, 2)}" for name, value in values.items())

    yield f"Sent {result['sent']}: {figures(result['outcomes'])}. No chunk in time: {result['missed']}"
    if "latency_ms" in result:
        yield f"Round trip, ms: {figures(result['latency_ms'])}"
        yield f"  during scrapes: {figures(result['latency_during_scrapes_ms'])}"
        if result["plan"]["robots"] > 1:
            yield f"Chunks of each robot: {' '.join(map(str, result['chunks_by_robot']))}"
            yield f"Batches: {figures(result['batches'])}"
        yield f"First tenth: {figures(result['tenths'][0])}"
        yield f"Last tenth: {figures(result['tenths'][-1])}"
        yield from (f"{name}: {figures(values)}" for name, values in result["memory"].items())
        yield "Time spent acting at {control_hz:g} Hz; X is execution / inference:".format(
            **result["roofline"][0]
        )
        yield "  actions played       X   in turn  overlapped"
        for row in result["roofline"]:
            yield "  {played:14} {x:7.2f} {in_turn:9.0%} {overlapped:11.0%}".format(**row)
    for fault in result["faults"]:
        yield f"{fault['name']}: {fault['failure'] or 'survived'} ({figures(fault['figures'])})"
    yield from (f"Error: {error}" for error in result["errors"][:10])
    yield "Passed" if result["passed"] else "Failed"


def _percentiles(values: NDArray[Any]) -> dict[str, float]:
    known = values[np.isfinite(values)]
    ranks = PERCENTILES if len(known) else {}
    return {"count": len(known)} | {name: float(np.percentile(known, rank)) for name, rank in ranks.items()}


def _met_a_scrape(chunks: NDArray[Any], scrapes: list[dict[str, float]]) -> NDArray[np.bool_]:
    began, ended = ([scrape[edge] for scrape in scrapes] for edge in ("began", "ended"))
    return np.searchsorted(began, chunks["answered"]) > np.searchsorted(ended, chunks["sent"])


def _batches(scrapes: list[dict[str, float]]) -> dict[str, float]:
    def grown(name: str) -> float:
        return scrapes[-1].get(name, 0) - scrapes[0].get(name, 0) if scrapes else 0

    count = grown("qi_batch_size_count")
    mean = grown("qi_batch_size_sum") / max(count, 1)
    return {"count": count, "mean_size": mean, "overloads": grown("qi_overloads_total")}


def _memory(recording: Recording, warm: float) -> dict[str, dict[str, float]]:
    memory = {}
    for name, metric in MEMORY.items():
        if sizes := [s[metric] / 1e6 for s in recording.scrapes if s["began"] >= warm and s.get(metric)]:
            memory[name] = {"warm": sizes[0], "last": sizes[-1], "growth": max(sizes) - sizes[0]}
    return memory


def _pace(part: NDArray[Any], recording: Recording) -> dict[str, float]:
    """On a shared machine, the server's CPU time per request is steadier than the clock."""
    start, end = part["sent"][0], part["answered"].max()
    pace = {"per_second": len(part) / (end - start), "p50_ms": float(np.median(latency_ms(part)))}
    within = [scrape for scrape in recording.scrapes if start <= scrape["began"] <= end]
    if within and (requests := within[-1]["qi_requests_total"] - within[0]["qi_requests_total"]):
        seconds = within[-1]["process_cpu_seconds_total"] - within[0]["process_cpu_seconds_total"]
        pace["server_cpu_ms"] = 1e3 * seconds / requests
    return pace
