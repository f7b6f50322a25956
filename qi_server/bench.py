"""`qi bench`: time `Policy.infer` and the socket, on the graphs that `qi serve` would run."""

import multiprocessing
import platform
import resource
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from time import perf_counter
from typing import Any

import numpy as np
import torch

from qi_models.errors import LoadError
from qi_models.registry import random_family
from qi_server.policy import Policy
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import PolicySettings, ServerSettings
from qi_server.timing import median_interval, time_calls, time_round_trips
from qi_server.verify import encode, plain_engine, relative_error, run_calls

OBSERVATIONS = 16
CHECKED = 2


def run_bench(
    name: str, settings: PolicySettings, shape: str | None, calls: int, frame: tuple[int, int] | None
) -> dict[str, Any]:
    family, tokens = random_family(name), None
    if shape or (family and not settings.preset):
        if not family:
            raise LoadError("--shape is for random models; a checkpoint is timed at its own shape")
        shape = shape or next(iter(family.shapes))
        if shape not in family.shapes:
            raise LoadError(f"--shape {shape}: {family.name} has {', '.join(family.shapes)}")
        preset, tokens = family.shapes[shape]
        settings = settings.model_copy(update={"preset": preset})

    started = perf_counter()
    policy = Policy(name, settings)
    ready = perf_counter() - started
    return {"model": name, "shape": shape, "ready_s": ready} | measure(policy, tokens, calls, frame)


def measure(
    policy: Policy, tokens: int | None, calls: int, frame: tuple[int, int] | None = None
) -> dict[str, Any]:
    observations = make_observations(policy, tokens, frame)
    with serving(policy, ServerSettings(port=0)) as url:
        times = time_calls(policy.infer, observations, calls)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            round_trips = client.submit(time_round_trips, url, observations, calls).result()
    timings = [policy.infer(observation)["policy_timing"] for observation in observations]
    gpu = policy.backend.gpu
    peak = (
        torch.cuda.max_memory_reserved() if gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    free, total = torch.cuda.mem_get_info() if gpu else (0, 0)

    checked = encode(policy, observations[:CHECKED])
    exact = run_calls(plain_engine(policy, torch.float32), checked)
    return {
        "precision": policy.backend.precision,
        "steps": policy.model.steps,
        "calls": calls,
        "p50_ms": np.median(times),
        "p50_ci_ms": median_interval(times),
        "p99_ms": np.quantile(times, 0.99),
        "wire_p50_ms": np.median(round_trips),
        "host_ms": np.median([timing["preprocess_ms"] + timing["postprocess_ms"] for timing in timings]),
        "samples_per_s": 1e3 / np.mean(times),
        "peak_gb": peak / 1e9,
        "gpu_used_gb": (total - free) / 1e9,
        "rel_error": relative_error(run_calls(policy.engine, checked), exact),
        "plain_rel_error": relative_error(
            run_calls(plain_engine(policy, policy.backend.ops.dtype), checked), exact
        ),
        "gpu": gpu and gpu.name,
        "sms": gpu and gpu.sms,
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "qi": version("qi-server"),
        }
        | ({"triton": version("triton"), "cuda": torch.version.cuda} if gpu else {}),
    }


def make_observations(
    policy: Policy, tokens: int | None, frame: tuple[int, int] | None = None
) -> list[dict[str, Any]]:
    """All differ. With `tokens`, each prompt gets as many words as make exactly that many."""
    observations = [
        sample_observation(policy.metadata["inputs"], seed, frame=frame) for seed in range(OBSERVATIONS)
    ]
    for seed, observation in enumerate(observations if tokens else ()):
        state = policy.reader.read(observation).state
        missing = (tokens or 0) - policy.model.processor.count_tokens(observation["prompt"], state)
        observation["prompt"] += f" {chr(ord('a') + seed)}" * missing
    return observations
