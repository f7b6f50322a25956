"""Time `Policy.infer` and the socket, on the graphs that `qi serve` would run."""

import multiprocessing
import platform
import resource
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.metadata import version
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import numpy as np
import torch

from qi_models.errors import LoadError
from qi_models.interface import Call
from qi_models.outputs import relative_error
from qi_models.registry import random_family
from qi_server.bench.stages import time_ladder, time_stages
from qi_server.bench.timing import Observations, median_interval, time_calls, time_round_trips
from qi_server.policy import Policy
from qi_server.ranks.leader import Leader
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import PolicySettings, ServerSettings
from qi_server.slots import BATCHES
from qi_server.verify import encode, plain_engine, run_calls

OBSERVATIONS = 16
CHECKED = 2
FEWEST_BATCHES = 10


def run_bench(
    name: str,
    settings: PolicySettings,
    shape: str | None,
    calls: int,
    frame: tuple[int, int] | None,
    ladder: bool,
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
    observations = make_observations(policy, tokens, frame)
    checked = encode(policy, observations[:CHECKED])
    # Memory is read before the later steps, which need more of it than serving does.
    return (
        {"model": name, "shape": shape, "precision": policy.backend.precision, "steps": policy.model.steps}
        | {"reused_steps": list(policy.model.reused_steps), "calls": calls, "ready_s": ready}
        | measure_latency(policy, observations, calls)
        | (measure_batches(policy, observations, calls) if settings.max_batch > 1 else {})
        | measure_memory(policy)
        | measure_error(policy, checked)
        | ({} if isinstance(policy.engine, Leader) else time_stages(policy, checked[0]))
        | ({"ladder_ms": time_ladder(policy, checked[0])} if ladder else {})
        | describe_machine(policy)
    )


def measure_latency(policy: Policy, observations: Observations, calls: int) -> dict[str, Any]:
    with serving(policy, ServerSettings(port=0)) as url:
        times = time_calls(policy.infer, observations, calls)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            round_trips = client.submit(time_round_trips, url, observations, calls).result()
    timings = [policy.infer(observation)["policy_timing"] for observation in observations]
    return {
        "p50_ms": np.median(times),
        "p50_ci_ms": median_interval(times),
        "p99_ms": np.quantile(times, 0.99),
        "wire_p50_ms": np.median(round_trips),
        "host_ms": np.median([timing["preprocess_ms"] + timing["postprocess_ms"] for timing in timings]),
        "samples_per_s": 1e3 / np.mean(times),
    }


def measure_batches(policy: Policy, observations: Observations, calls: int) -> dict[str, Any]:
    def infer(size: int, _: object) -> None:
        with ExitStack() as held:
            requests = [held.enter_context(policy.prepare(o)) for o in islice(cycle(observations), size)]
            for request in requests:
                policy.steer(request)
            for result in policy.run(requests):
                if isinstance(result, Exception):
                    raise result

    medians = {
        size: np.median(time_calls(partial(infer, size), observations, max(calls // size, FEWEST_BATCHES)))
        for size in policy.engine.batch_sizes
    }
    size, rounds = max(medians), max(calls // max(medians), 2 * FEWEST_BATCHES)
    # As in a server, one batch is prepared while another runs.
    with ThreadPoolExecutor(BATCHES) as callers:
        started = perf_counter()
        list(callers.map(partial(infer, size), range(rounds)))
        return {"batch_ms": medians, "samples_per_s": size * rounds / (perf_counter() - started)}


def measure_memory(policy: Policy) -> dict[str, float]:
    if not policy.backend.gpu:
        return {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    free, total = torch.cuda.mem_get_info()
    return {"peak_gb": torch.cuda.max_memory_reserved() / 1e9, "gpu_used_gb": (total - free) / 1e9}


def measure_error(policy: Policy, calls: Sequence[Call]) -> dict[str, float]:
    exact = run_calls(plain_engine(policy, torch.float32), calls)
    engines = {"rel_error": policy.engine, "plain_rel_error": plain_engine(policy, policy.backend.ops.dtype)}
    return {name: relative_error(run_calls(engine, calls), exact) for name, engine in engines.items()}


def describe_machine(policy: Policy) -> dict[str, Any]:
    gpu = policy.backend.gpu
    versions = {"python": platform.python_version(), "torch": torch.__version__, "qi": version("qi-server")}
    if gpu:
        versions |= {"triton": import_module("triton").__version__, "cuda": str(torch.version.cuda)}
    return {"gpu": gpu and gpu.name, "sms": gpu and gpu.sms, "versions": versions}


def make_observations(
    policy: Policy, tokens: int | None, frame: tuple[int, int] | None = None
) -> list[dict[str, Any]]:
    """All differ. With `tokens`, each prompt gets as many words as make exactly that many."""
    inputs, prompt = policy.metadata["inputs"], policy.reader.signature.made_up_prompt("pick up the cup")
    observations = [sample_observation(inputs, seed, prompt, frame) for seed in range(OBSERVATIONS)]
    for seed, observation in enumerate(observations if tokens else ()):
        state = policy.reader.read(observation).state
        missing = (tokens or 0) - policy.model.processor.count_tokens(observation["prompt"], state)
        observation["prompt"] += f" {chr(ord('a') + seed)}" * missing
    return observations
