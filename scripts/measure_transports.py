"""Times what each transport adds to `Policy.infer`, and prints a table.

    python -m scripts.measure_transports random:pi05 --preset libero

The model is served from this process, and each client runs in another. `--stand-in MS` puts a wait in the
network's place, polled as a GPU is. LeRobot's client needs LeRobot; C++ and ROS 2 need tests/isolated.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from time import perf_counter

import numpy as np
import psutil

import qi_server
from qi_server.samples import sample_observation
from tests.transports import ways

FRAMES = ((224, 224), (720, 1280))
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
    "ros": lambda server, *_: import_module("tests.bridges.ways").ros_way(server.url),
}


def median_ms(ask, observations, calls):
    seconds = [ask(observations[call % SCENES])[1] for call in range(WARM_UP_CALLS + calls)]
    return 1e3 * np.median(seconds[WARM_UP_CALLS:])


def time_way(name, server, family, observations, calls):
    with WAYS[name](server, observations[0], family) as ask:
        return median_ms(ask, observations, calls)


def stand_in(policy, seconds):
    engine, output, end = policy.engine, np.zeros(policy.metadata["noise_shape"], np.float32), 0.0

    def launch(_):
        nonlocal end
        end = perf_counter() + seconds

    def run(_):
        while not engine.is_done():
            pass
        return output

    engine.is_polled, engine.is_done = True, lambda: perf_counter() >= end
    engine.load, engine.launch, engine.run = lambda _: None, launch, run
    policy.warm_up_seconds, policy._thread = seconds, None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--preset")
    parser.add_argument("--stand-in", type=float, metavar="MS")
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:-2])
    options = parser.parse_args()
    policy = qi_server.Policy.load(options.model, preset=options.preset)
    if options.stand_in:
        stand_in(policy, options.stand_in / 1e3)
    measure(policy, options.ways, options.calls)


def measure(policy, names, calls):
    from tests.server.live import serve_all  # It imports torch, which the clients should not wait for.

    metadata, spawn = policy.metadata, multiprocessing.get_context("spawn")
    print("| Added ms |", " | ".join(f"{width}x{height}" for height, width in FRAMES), "|\n|---|---|---|")
    baselines, began = {}, others_seconds()
    started = perf_counter()
    for name in names:
        added = []
        with serve_all(policy) as server, ProcessPoolExecutor(1, spawn) as client:
            for frame in FRAMES:
                scenes = [sample_observation(metadata["inputs"], seed, frame=frame) for seed in range(SCENES)]
                if is_jpeg := name == "rest-json":
                    scenes = [ways.compress(scene, "JPEG") for scene in scenes]
                if (frame, is_jpeg) not in baselines:
                    baselines[frame, is_jpeg] = median_ms(ways.timed(policy.infer), scenes, calls)
                trip = client.submit(time_way, name, server, metadata["family"], scenes, calls).result()
                added.append(f"{trip - baselines[frame, is_jpeg]:.2f}")
        print(f"| {name} |", " | ".join(added), "|", flush=True)
    print(
        "Policy.infer, ms:",
        ", ".join(f"{ms:.2f}{' with JPEGs' * jpeg}" for (_, jpeg), ms in baselines.items()),
    )
    cores = (others_seconds() - began) / (perf_counter() - started)
    print(f"Other programs kept {cores:.1f} of {psutil.cpu_count()} cores busy")


def others_seconds():
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - sum(os.times()[:4])


if __name__ == "__main__":
    main()
