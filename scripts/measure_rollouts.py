"""Measures a weight update under load, and `infer_batch`, for docs/rollouts.md.

python scripts/measure_rollouts.py [--model random:pi05] [--preset libero] [--precision fp8] [--batch 32]
"""

import argparse
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np
import torch

from qi_models.state_dict import sources
from qi_server import Policy
from qi_server.rollouts import Exploration
from qi_server.samples import sample_observation

UPDATES, ROUNDS = 5, 10


def measure_updates(policy: Policy) -> None:
    """A thread asks without a break. The longest wait between its replies has all that an update costs it."""
    source, ops = next(sources(policy.model.build.tensors)), policy.backend.ops
    state_dict = {name: source.read(name, ops.device, ops.dtype) for name in source.shapes}
    observation, replies, done = sample_observation(policy.metadata["inputs"], 0), [], threading.Event()

    def keep_asking() -> None:
        while not done.is_set():
            policy.infer(observation)
            replies.append(perf_counter())

    pauses, seconds, reserved = [], [], torch.cuda.memory_reserved()
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(keep_asking)
        done.wait(1)
        quiet = len(replies)
        try:
            for _ in range(UPDATES):
                started = perf_counter()
                policy.update_weights(state_dict)
                seconds.append(perf_counter() - started)
                pauses.append(policy.updater.pause_seconds)
                done.wait(0.1)
        finally:
            done.set()
        asking.result()
    gaps = 1e3 * np.diff(replies)
    print(f"update: {statistics.median(seconds):.2f} s each, of {UPDATES}")
    print(f"  longest pause: {1e3 * max(pauses):.1f} ms")
    print(f"  between replies: {np.median(gaps[:quiet]):.1f} ms before, {gaps[quiet:].max():.1f} ms at most")
    print(f"  memory taken: {(torch.cuda.memory_reserved() - reserved) / 1e6:.0f} MB")


def measure_batches(policy: Policy, count: int) -> None:
    """As in a rollout, each round waits for the actions of the last."""
    singles = [sample_observation(policy.metadata["inputs"], seed) for seed in range(count)]
    batch = {"prompt": [single.pop("prompt") for single in singles]} | {
        key: torch.tensor(np.stack([single[key] for single in singles]), device=policy.backend.ops.device)
        for key in singles[0]
    }
    for name, exploration in (("plain", None), ("flow_sde", Exploration())):
        seconds = []
        for _ in range(1 + ROUNDS):
            started = perf_counter()
            assert policy.infer_batch(batch, exploration)["valid"].all()
            seconds.append(perf_counter() - started)
        print(f"infer_batch of {count}, {name}: {count / statistics.median(seconds[1:]):.0f} samples/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:pi05")
    parser.add_argument("--preset", default="libero")
    parser.add_argument("--precision")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tuning-seconds", type=float, default=45)
    settings = vars(parser.parse_args())
    model, batch = settings.pop("model"), settings.pop("batch")
    policy = Policy.load(model, max_batch=batch, weight_updates=True, self_check=False, **settings)
    print("{family} in {precision} on {device}".format(**policy.metadata))
    measure_updates(policy)
    for count in (batch, 4 * batch):
        measure_batches(policy, count)
