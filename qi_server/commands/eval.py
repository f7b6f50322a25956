"""The flags of `qi eval`, and its report for people."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qi_models.errors import LoadError
from qi_models.extras import needing_extra
from qi_server import options

if TYPE_CHECKING:
    from qi_server.evaluation.run import Server
    from qi_server.evaluation.suite import Suite
    from qi_server.settings import Settings


@options.with_checkpoint_flags
def evaluate(
    suite: Annotated[str, Argument(help="metaworld, libero (LIBERO-10), or another such as libero_goal.")],
    url: Annotated[str | None, Option(help="A running server, such as ws://127.0.0.1:8000.")] = None,
    model: Annotated[str | None, Option(help="A model to serve meanwhile, such as demo.")] = None,
    task: Annotated[
        list[str] | None, Option(help="Only this task; for Meta-World also NAME=PROMPT. Repeatable.")
    ] = None,
    episodes: Annotated[
        int | None, Option(min=1, max=10**5, help="For each task. The default is 30, and 50 for LIBERO.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the scenes and the noise.")] = 7,
    replan: Annotated[int, Option(min=1, help="Steps from one observation to the next.")] = 5,
    delay: Annotated[int, Option(min=0, help="Steps from an observation to its chunk.")] = 0,
    chunking: Annotated[bool, Option(help="Under a delay, join chunks by real-time chunking.")] = True,
    max_steps: Annotated[int | None, Option(min=1, help="End episodes sooner than the suite does.")] = None,
    blackout: Annotated[bool, Option("--blackout", help="Send black frames, as a control.")] = False,
    results: Annotated[Path | None, Option(help="A file to keep each episode's outcome in.")] = None,
    videos: Annotated[Path | None, Option(help="A folder for an MP4 of each episode.")] = None,
    ca_file: Annotated[Path | None, Option(help="The certificates to trust for wss://.")] = None,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.Precision = None,
    steps: options.Steps = None,
    warm_start: options.WarmStart = None,
    dit_cache: options.DitCache = None,
    as_json: options.AsJson = False,
    **checkpoint: object,
) -> None:
    """Drive a simulated robot from a server, and report how often it succeeds."""
    flags = dict(locals()) | checkpoint
    from qi_server.evaluation.episode import Rules
    from qi_server.evaluation.run import Evaluation
    from qi_server.settings import PolicySettings, read_settings

    # The simulators print, and standard output is for the report.
    with options.command(), redirect_stdout(sys.stderr):
        if (url is None) == (model is None):
            raise LoadError("give either --url for a running server, or --model to start one")
        if url and (given := [name for name in PolicySettings.model_fields if flags.get(name) is not None]):
            raise LoadError(f"--{given[0].replace('_', '-')} is for --model; with --url, give it to qi serve")
        settings, chosen = read_settings(config, flags), _open_suite(suite, task or [])
        rules = Rules(max_steps or chosen.max_steps, seed, replan, delay, chunking, blackout)
        chosen.check(episodes or chosen.episodes, rules.max_steps)
        if videos:
            _prepare(videos, suite.partition("_")[0])
        with _server(url, model, ca_file, settings, chosen) as server:
            evaluation = Evaluation(chosen, server, rules, episodes or chosen.episodes, videos)
            report = evaluation.run(results, settings.cache_dir, model or server.url)
    print(json.dumps(report) if as_json else _text(report))


def _open_suite(name: str, tasks: list[str]) -> "Suite":
    from qi_server.evaluation import libero, metaworld

    if name == "metaworld":
        return metaworld.open_suite(tasks)
    if name == "libero" or name in libero.MAX_STEPS:
        return libero.open_suite("libero_10" if name == "libero" else name, tasks)
    raise LoadError(f"there is no suite {name!r}; Qi has metaworld, libero, {', '.join(libero.MAX_STEPS)}")


def _prepare(videos: Path, extra: str) -> None:
    with needing_extra(extra, "--videos"):
        import_module("imageio_ffmpeg")
    try:
        videos.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LoadError(f"--videos {videos}: {error.strerror}") from error


@contextmanager
def _server(
    url: str | None, model: str | None, ca_file: Path | None, settings: "Settings", suite: "Suite"
) -> Iterator["Server"]:
    from qi_server.evaluation.run import Server

    if model is None:
        yield Server(str(url), settings.api_key.get_secret_value() if settings.api_key else None, ca_file)
        return
    from qi_server.policy import Policy
    from qi_server.server import serving
    from qi_server.settings import ServerSettings

    policy = Policy(model, settings.model_copy(update={"preset": settings.preset or suite.preset}))
    with serving(policy, ServerSettings(port=0, record=settings.record, record_mb=settings.record_mb)) as url:
        yield Server(url)


def _text(report: dict[str, Any]) -> str:
    rows = report["tasks"] | {"all": report}
    width = max(map(len, rows))
    return "\n".join(
        "{:{}}  {successes:4} of {episodes:<4} {success_rate:6.1%}   95% interval: {:.1%} to {:.1%}".format(
            name, width, *row["interval"], **row
        )
        for name, row in rows.items()
    )
