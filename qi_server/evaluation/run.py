"""Every episode of a suite against one server."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from websockets.exceptions import InvalidURI

from qi_models.errors import LoadError
from qi_server.client import Connection, Refused, connect
from qi_server.client.common import tls_context
from qi_server.evaluation.episode import Outcome, Rules, play
from qi_server.evaluation.journal import Heading, Journal
from qi_server.evaluation.score import score
from qi_server.evaluation.suite import Metadata, Picture, Scene, Suite, Task
from qi_server.progress import show_progress

log = logging.getLogger(__name__)

SILENCE_SECONDS = 600
"""A large model on a CPU may take minutes over a new prompt."""
SERVER_FACTS = ("family", "precision", "steps", "reused_steps", "warm_start", "random_weights")


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        try:
            tls_context(self.url, self.ca_file)
        except (InvalidURI, OSError, ValueError) as error:
            raise LoadError(f"--url or --ca-file: {error}") from error

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        try:
            with connect(self.url, self.api_key, SILENCE_SECONDS, self.ca_file, poll=False) as client:
                yield client
        except Refused as error:
            raise LoadError(f"the server refused an observation: {error}") from error
        except OSError as error:
            raise LoadError(f"{self.url}: {error}") from error


@dataclass(frozen=True)
class Evaluation:
    suite: Suite
    server: Server
    rules: Rules
    episodes: int
    videos: Path | None = None

    def run(self, results: Path | None, cache_dir: Path, model: str) -> dict[str, Any]:
        """Without a file for the `results`, they stay in the cache until the last episode is over."""
        with self.server.connect() as client:
            metadata = client.metadata
            self._check(metadata)
            heading = self._heading(client)
        name = hashlib.sha256(json.dumps([model, heading.conditions]).encode()).hexdigest()[:16]
        journal = Journal(results or cache_dir / "eval" / f"{name}.jsonl", heading)
        if journal.outcomes:
            log.info("Resuming after %d episodes, from %s", len(journal.outcomes), journal.path)
        self._play_missing(journal, metadata)
        if not results:
            journal.path.unlink(missing_ok=True)
        tasks = {
            task.name: [journal.outcomes[task.name, episode] for episode in range(self.episodes)]
            for task in self.suite.tasks
        }
        everything = [outcome for outcomes in tasks.values() for outcome in outcomes]
        return score(everything) | {
            "tasks": {name: score(outcomes) for name, outcomes in tasks.items()},
            "conditions": heading.conditions,
        }

    def _check(self, metadata: Metadata) -> None:
        suite = self.suite
        if "qi_version" not in metadata:
            raise LoadError(f"{self.server.url} is not a Qi server")
        if metadata["action_dim"] != suite.action_dim:
            raise LoadError(
                f"{suite.name} takes {suite.action_dim} numbers for an action, "
                f"and the model gives {metadata['action_dim']}"
            )
        self.rules.check(metadata)

    def _heading(self, client: Connection) -> Heading:
        task, replies = self.suite.tasks[0], []

        def infer(observation: Any) -> Any:
            replies.append(client.infer(observation))
            return replies[-1]

        with self._scene(task, client.metadata) as scene:
            play(scene, infer, task, 0, replace(self.rules, max_steps=1))
        conditions = {"suite": self.suite.name, "prompts": dict(self.suite.tasks), **asdict(self.rules)}
        conditions |= {fact: client.metadata.get(fact) for fact in SERVER_FACTS}
        return Heading(conditions=conditions, chunk=replies[0]["actions"].tolist())

    def _play_missing(self, journal: Journal, metadata: Metadata) -> None:
        with show_progress() as report:
            for number, task in enumerate(self.suite.tasks):
                if missing := [n for n in range(self.episodes) if (task.name, n) not in journal.outcomes]:
                    stage = f"Task {number + 1} of {len(self.suite.tasks)}: {task.name}"
                    with self._scene(task, metadata) as scene:
                        for episode in missing:
                            report(stage, episode, self.episodes)
                            journal.add(self._play(scene, task, episode, metadata))

    def _play(self, scene: Scene, task: Task, episode: int, metadata: Metadata) -> Outcome:
        pictures = []
        watch = (lambda: pictures.append(scene.picture())) if self.videos else None
        # A connection of its own, so that the server keeps nothing of the episode before.
        with self.server.connect() as client:
            if client.metadata != metadata:
                raise LoadError(f"{self.server.url} now serves another model, or with other settings")
            outcome = play(scene, client.infer, task, episode, self.rules, watch)
        if self.videos:
            name = f"{task.name}-{episode}-{'success' if outcome.success else 'failure'}.mp4"
            _write_video(self.videos / name, pictures, self.suite.rate_hz)
        return outcome

    def _scene(self, task: Task, metadata: Metadata) -> closing[Scene]:
        return closing(self.suite.open_scene(task.name, self.rules.seed, metadata))


def _write_video(path: Path, pictures: list[Picture], rate_hz: int) -> None:
    import imageio.v2 as imageio

    try:
        path.write_bytes(imageio.mimwrite("<bytes>", pictures, format="mp4", fps=rate_hz))
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror or error}") from error
