"""`qi demo`: serve a small model, drive it over the socket, and say what happened."""

import asyncio
import io
import statistics
from pathlib import Path
from time import perf_counter

import numpy as np
import PIL.Image

from qi_models.errors import LoadError
from qi_server.client import Refused, connect, open_stream
from qi_server.policy import Policy
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import ServerSettings

MODEL = "random:pi05-tiny"
WORLD_MODEL = "random:fastwam-tiny"
CALLS = 20


def run_demo() -> None:
    print(f"The demo serves {MODEL}: pi0.5 at test size, with random weights. Its actions mean nothing.")
    policy = Policy.load(MODEL, tuning_seconds=0)
    with serving(policy, ServerSettings(port=0)) as url, connect(url) as client:
        inputs = client.metadata["inputs"]
        print(f"\nServing at {url} on {client.metadata['device']}. The model expects a prompt and:")
        for key, array in inputs.items():
            print(f"  {key}: {array['dtype']} {array['shape']}")

        times = []
        for seed in range(CALLS):
            observation = sample_observation(inputs, seed, frame=(480, 640))
            started = perf_counter()
            actions = client.infer(observation)["actions"]
            times.append(perf_counter() - started)
        median_ms = 1e3 * statistics.median(times)
        print(f"\nSent {CALLS} observations with 640x480 frames. Median round trip: {median_ms:.1f} ms")
        print(
            f"Each reply is a chunk of {len(actions)} actions. The last began with {np.round(actions[0], 3)}"
        )

        del observation[next(iter(inputs))]
        try:
            client.infer(observation)
        except Refused as refusal:
            print(f"\nWithout a camera, the server answers with a reason and no actions:\n  {refusal}")
    print("\nTo serve a real checkpoint: qi serve FOLDER")


def run_frames_demo(gif: Path) -> None:
    async def ask(url: str) -> list[bytes]:
        async with open_stream(url) as stream:
            await stream.observe(0, sample_observation(stream.metadata["inputs"], 0), frames=True)
            print(f"First came a chunk of {len((await stream.receive())['actions'])} actions.")
            return (await stream.receive())["frames"]

    print(f"The demo serves {WORLD_MODEL}. Its weights are random, so its frames are noise.")
    policy = Policy.load(WORLD_MODEL, tuning_seconds=0, predict_frames=True)
    with serving(policy, ServerSettings(port=0)) as url:
        first, *rest = (PIL.Image.open(io.BytesIO(jpeg)) for jpeg in asyncio.run(ask(url)))
    try:
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=200, loop=0)
    except OSError as error:
        raise LoadError(f"--gif {gif}: {error.strerror}") from error
    print(f"Then came {1 + len(rest)} frames, which are now in {gif}")
