"""`qi demo`: serve the built-in policy, drive it over the socket, and say what happened."""

import asyncio
import io
import statistics
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from time import perf_counter

import numpy as np
import PIL.Image
import PIL.ImageDraw

from qi_models.errors import LoadError
from qi_models.interface import Floats
from qi_server.client import Connection, Refused, connect, open_stream
from qi_server.evaluation.episode import Rules, play
from qi_server.evaluation.metaworld import PLAIN_CAMERA, STATE, open_suite
from qi_server.evaluation.suite import Picture, Suite, Task
from qi_server.policy import Policy
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import ServerSettings

WORLD_MODEL = "random:fastwam-tiny"
RECORDED = Path(__file__).with_name("demo_episodes")
"""Made by scripts/collect_demo.py, from scenes that training never saw."""
FILM = Path("qi-demo.gif")
STEPS_A_PICTURE, PICTURE_MS, LAST_PICTURE_MS = 4, 80, 1000


def run_demo() -> None:
    print("The demo serves a pi0.5 of 3 million parameters, trained on five tasks of Meta-World.")
    policy = Policy.load("demo", tuning_seconds=0)
    with serving(policy, ServerSettings(port=0)) as url, connect(url, poll=False) as client:
        print(f"\nServing at {url} on {client.metadata['device']}. The model expects a prompt and:")
        for key, array in client.metadata["inputs"].items():
            print(f"  {key}: {array['dtype']} {array['shape']}")
        _replay(client)
        try:
            client.infer({STATE: [0, 0.6, 0.2, 1], "prompt": "Open a drawer"})
        except Refused as refusal:
            print(f"\nWithout a camera, the server answers with a reason and no actions:\n  {refusal}")
        if find_spec("metaworld"):
            _simulate(client)
        else:
            print("\nTo see it drive the robot: pip install '.[metaworld]', and run qi demo again")
    print("\nTo serve your own checkpoint: qi serve FOLDER")


def _replay(client: Connection) -> None:
    print("\nOn recorded frames, its mean distance from the expert's actions, which run from -1 to 1:")
    times: list[float] = []

    def distance(prompt: str, frame: Picture, state: Floats, chunk: Floats) -> float:
        started = perf_counter()
        reply = client.infer({PLAIN_CAMERA: frame, STATE: state, "prompt": prompt, "seed": len(times)})
        times.append(perf_counter() - started)
        return np.abs(reply["actions"] - chunk).mean()

    for path in sorted(RECORDED.glob("*.npz")):
        with np.load(path) as episode:
            prompt = str(episode["prompt"])
            calls = list(zip(episode["frames"], episode["states"], episode["chunks"], strict=True))
        seeing = statistics.fmean(distance(prompt, *call) for call in calls)
        blind = statistics.fmean(distance(prompt, 0 * frame, *rest) for frame, *rest in calls)
        print(f"  {prompt:36} {seeing:.2f}   with the camera blacked out: {blind:.2f}")
    print(f"Each of the {len(times)} replies was a chunk of {client.metadata['horizon']} actions.")
    print(f"Median round trip: {1e3 * statistics.median(times):.1f} ms")


def _simulate(client: Connection) -> None:
    print("\nIn the simulator:")
    suite = open_suite()
    films = [_film(client, suite, task) for task in suite.tasks]
    moments = range(max(map(len, films)))
    rows = [np.hstack([film[min(moment, len(film) - 1)] for film in films]) for moment in moments]
    # With one palette, a GIF stores only what moves.
    colours = PIL.Image.fromarray(np.vstack([rows[0], rows[-1]])).quantize(
        255, PIL.Image.Quantize.MAXCOVERAGE
    )
    pictures = [
        PIL.Image.fromarray(row).quantize(palette=colours, dither=PIL.Image.Dither.NONE) for row in rows
    ]
    _write_gif(FILM, pictures, [PICTURE_MS] * (len(rows) - 1) + [LAST_PICTURE_MS])
    print(f"The film is in {FILM}. To measure its success: qi eval metaworld --model demo")


def _film(client: Connection, suite: Suite, task: Task) -> list[Picture]:
    rules, steps = Rules(suite.max_steps), count()
    pictures: list[Picture] = []

    def shoot() -> None:
        picture = PIL.Image.fromarray(scene.picture())
        PIL.ImageDraw.Draw(picture).text(
            (picture.width / 2, picture.height - 8), task.prompt, anchor="ms", font_size=14
        )
        pictures.append(np.asarray(picture))

    def watch() -> None:
        if next(steps) % STEPS_A_PICTURE == 0:
            shoot()

    with closing(suite.open_scene(task.name, rules.seed, client.metadata)) as scene:
        outcome = play(scene, client.infer, task, 0, rules, watch)
        shoot()
    print(f"  {task.prompt:36} {'done' if outcome.success else 'not done'} after {outcome.steps} steps")
    return pictures


def run_frames_demo(gif: Path) -> None:
    async def ask(url: str) -> list[bytes]:
        async with open_stream(url) as stream:
            await stream.observe(0, sample_observation(stream.metadata["inputs"], 0), frames=True)
            print(f"First came a chunk of {len((await stream.receive())['actions'])} actions.")
            return (await stream.receive())["frames"]

    print(f"The demo serves {WORLD_MODEL}. Its weights are random, so its frames are noise.")
    policy = Policy.load(WORLD_MODEL, tuning_seconds=0, predict_frames=True)
    with serving(policy, ServerSettings(port=0)) as url:
        frames = [PIL.Image.open(io.BytesIO(jpeg)) for jpeg in asyncio.run(ask(url))]
    _write_gif(gif, frames, [200] * len(frames))
    print(f"Then came {len(frames)} frames, which are now in {gif}")


def _write_gif(path: Path, pictures: Sequence[PIL.Image.Image], milliseconds: list[int]) -> None:
    try:
        pictures[0].save(
            path, "GIF", save_all=True, append_images=pictures[1:], duration=milliseconds, loop=0
        )
    except OSError as error:
        raise LoadError(f"the GIF {path}: {error.strerror}") from error
