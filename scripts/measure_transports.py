"""Times what each transport adds to `Policy.infer`, and prints a table.

    python -m scripts.measure_transports random:pi05 --preset libero

The model is served from this process, and each client runs in another. `--stand-in MS` puts a wait in the
network's place, polled as a GPU is. LeRobot's client needs LeRobot; C++ and ROS 2 need tests/isolated.
"""

import argparse
import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product
from time import perf_counter

import numpy as np
import psutil

import qi_server
from qi_server.samples import sample_observation
from tests.transports import ways

FRAMES = {"224x224": (224, 224), "1280x720": (720, 1280)}
FLOORS = ("rest-msgpack", "grpc", "grpc-stream", "lerobot", "ros")
WARM_UP_CALLS, SCENES = 5, 4
WAYS = {
    "websocket": lambda server, *_: ways.asking_way(server.websocket),
    "openpi": lambda server, *_: ways.openpi_way(server.websocket),
    "streaming": lambda server, *_: ways.streaming_way(server.websocket),
    "rest-msgpack": lambda server, *_: ways.msgpack_way(server.rest),
    "rest-json": lambda server, *_: ways.json_way(server.rest),
    "grpc": lambda server, *_: ways.grpc_way(server.grpc),
    "grpc-stream": lambda server, *_: ways.grpc_stream_way(server.grpc),
    "groot": lambda server, *_: ways.groot_way(server.groot),
    "lerobot": lambda server, *robot: import_module("tests.transports.lerobot_way").lerobot_way(
        server.lerobot, *robot
    ),
    "cpp": lambda server, *_: import_module("tests.bridges.ways").cpp_way(server.url, "release"),
    "ros": lambda server, *_: import_module("tests.bridges.ways").ros_way(
        server.url, program=getattr(server, "bridge", ("qi_server", "ros"))
    ),
}


def median_ms(ask, observations, calls):
    seconds = [ask(observations[call % SCENES])[1] for call in range(WARM_UP_CALLS + calls)]
    return 1e3 * np.median(seconds[WARM_UP_CALLS:])


def time_way(name, server, family, observations, calls):
    with WAYS[name](server, observations[0], family) as ask:
        return median_ms(ask, observations, calls)


def stand_in(policy, seconds):
    engine, output, end = policy.engine, np.zeros((1, *policy.metadata["noise_shape"]), np.float32), 0.0

    def launch(_):
        nonlocal end
        end = perf_counter() + seconds

    def run_batch(_):
        while not engine.is_done():
            pass
        return output

    engine.is_polled, engine.is_done = True, lambda: perf_counter() >= end
    engine.load, engine.launch, engine.run_batch = lambda _: None, launch, run_batch
    policy.warm_up_seconds, policy.batch_seconds, policy._thread = seconds, {1: seconds}, None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--preset")
    parser.add_argument("--stand-in", type=float, metavar="MS")
    parser.add_argument("--calls", type=int, default=30, help="In each round.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--frames", nargs="+", choices=FRAMES, default=list(FRAMES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:-2])
    options = parser.parse_args()
    policy = qi_server.Policy.load(options.model, preset=options.preset)
    if options.stand_in:
        stand_in(policy, options.stand_in / 1e3)
    measure(policy, options.ways, options.calls, options.rounds, options.frames)


def measure(policy, names, calls, rounds=1, frames=tuple(FRAMES)):
    """The ways take turns, so that a machine's slow moments fall on all of them."""
    results, began, started = defaultdict(list), others_seconds(), perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        for _, name, frame in product(range(rounds), names, frames):
            results[name, frame].append(time_round(policy, client, name, frame, calls))
    print("| Added ms |", " | ".join(f"{frame} | Floor" for frame in frames), "|")
    print("|---" * (1 + 2 * len(frames)) + "|")
    for name in names:
        cells = np.concatenate([np.median(results[name, frame], 0) for frame in frames])
        print(f"| {name} |", " | ".join("" if np.isnan(ms) else f"{ms:.2f}" for ms in cells), "|")
    cores = (others_seconds() - began) / (perf_counter() - started)
    print(f"Other programs kept {cores:.1f} of {psutil.cpu_count()} cores busy")


def time_round(policy, client, name, frame, calls):
    """What the way adds with Qi, and with a server that only waits as long as `Policy.infer` takes."""
    # They import torch, which the clients should not wait for.
    from scripts.bare_servers import bare_servers
    from tests.server.live import serve_all

    def trip(server):
        return client.submit(time_way, name, server, metadata["family"], scenes, calls).result()

    metadata = policy.metadata
    scenes = [sample_observation(metadata["inputs"], seed, frame=FRAMES[frame]) for seed in range(SCENES)]
    if name == "rest-json":
        scenes = [ways.compress(scene, "JPEG") for scene in scenes]
    with serve_all(policy) as server:
        direct = median_ms(ways.timed(policy.infer), scenes, calls)
        added = trip(server) - direct
        if name not in FLOORS:
            return added, np.nan
        if name == "ros":  # It asks the server for its metadata alone.
            server.bridge = ("scripts.bare_bridge", str(direct / 1e3), str(metadata["horizon"]))
            return added, trip(server) - direct
    with bare_servers(policy.infer(scenes[0])["actions"], direct / 1e3) as server:
        return added, trip(server) - direct


def others_seconds():
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - sum(os.times()[:4])


if __name__ == "__main__":
    main()
