"""The three runs."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from loadtest.faults import Faults, attempt
from loadtest.plot import plot
from loadtest.recording import Recording, record
from loadtest.report import describe, summarize
from loadtest.robots import Plan
from loadtest.target import OwnServer, Target, open_target, wait_until
from qi_server.progress import show_progress

app = typer.Typer(
    help="Load, soak and fault runs. Flags after `--` go to `qi serve`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Server = Annotated[str, Argument(help="A ws:// or wss:// URL, or a model to serve for this run.")]
Flags = Annotated[list[str] | None, Argument(help="Flags for `qi serve`.")]
Robots = Annotated[int, Option(min=1, max=1000)]
Rate = Annotated[float, Option(min=0.1, help="Observations a second from each robot.")]
Frame = Annotated[
    tuple[int, int] | None, Option(metavar="HEIGHT WIDTH", min=1, help="The default is the model's size.")
]
Chunking = Annotated[bool, Option(help="Send the last chunk back as committed actions.")]
ControlRate = Annotated[float, Option(min=0.1, help="The rate at which the robot plays actions.")]
ScrapeSeconds = Annotated[float, Option(min=0.05, help="The time between scrapes.")]
Out = Annotated[Path, Option(help="A folder for result.json and latency.png.")]
OUT = Path("build/loadtest")
FAULT_RUN_SECONDS = 3600


@app.command()
def load(
    server: Server,
    flags: Flags = None,
    robots: Robots = 1,
    rate: Rate = 50,
    seconds: Annotated[float, Option(min=0.1)] = 60,
    deadline_ms: Annotated[float | None, Option(min=0.1, help="The default is one period.")] = None,
    phase_seed: Annotated[
        int | None, Option(min=0, help="Draw the robots' phases from it, rather than spread them evenly.")
    ] = None,
    frame: Frame = None,
    chunking: Chunking = True,
    control_hz: ControlRate = 50,
    scrape_seconds: ScrapeSeconds = 5,
    out: Out = OUT,
) -> None:
    """Robots push observations at a set rate, whatever the server does."""
    requests = round(robots * rate * seconds)
    plan = Plan(requests, robots, rate, deadline_ms or 1e3 / rate, frame, chunking, phase_seed)
    with _reported(plan, control_hz, out) as recording, open_target(server, flags or []) as target:
        _run_to_the_end(target, recording, scrape_seconds)


@app.command()
def soak(
    server: Server,
    flags: Flags = None,
    robots: Robots = 2,
    requests: Annotated[int, Option(min=1)] = 1_100_000,
    frame: Frame = None,
    chunking: Chunking = True,
    control_hz: ControlRate = 50,
    scrape_seconds: ScrapeSeconds = 5,
    out: Out = OUT,
) -> None:
    """Robots ask as fast as answers come. Half of them stream, and half speak openpi's protocol."""
    plan = Plan(requests, robots, None, None, frame, chunking)
    with _reported(plan, control_hz, out) as recording, open_target(server, flags or []) as target:
        _run_to_the_end(target, recording, scrape_seconds)


@app.command()
def faults(
    server: Server,
    flags: Flags = None,
    rate: Rate = 5,
    clients: Annotated[int, Option(min=1, help="How many clients vanish.")] = 1000,
    frame: Frame = None,
    control_hz: ControlRate = 50,
    scrape_seconds: ScrapeSeconds = 1,
    out: Out = OUT,
) -> None:
    """Clients misbehave beside one good robot. Then the server is killed, if this run started it."""
    plan = Plan(round(rate * FAULT_RUN_SECONDS), 1, rate, None, frame)
    with _reported(plan, control_hz, out) as recording, open_target(server, flags or []) as target:
        trouble = Faults(target, clients, frame)
        with record(target, recording, scrape_seconds), show_progress() as report:
            wait_until(lambda: recording.requests_seen() > 1)
            for done, (name, fault) in enumerate(client_faults := trouble.of_clients().items()):
                report(name, done, len(client_faults))
                recording.faults.append(attempt(name, fault))
        if isinstance(target, OwnServer):
            recording.faults.append(
                attempt("server killed", partial(trouble.server_killed, target, control_hz))
            )


def _run_to_the_end(target: Target, recording: Recording, scrape_seconds: float) -> None:
    total = recording.plan.requests
    with record(target, recording, scrape_seconds) as fleet, show_progress() as report:
        while not fleet.poll(0.2):
            done = recording.requests_seen()
            report(f"{total:,} requests: {10 * done // total * 10}%", done, total)


@contextmanager
def _reported(plan: Plan, control_hz: float, out: Path) -> Iterator[Recording]:
    """What was measured is written however the run ends."""
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out.mkdir(parents=True, exist_ok=True)
    (out / "latency.png").unlink(missing_ok=True)
    recording = Recording(plan)
    try:
        yield recording
    except (Exception, KeyboardInterrupt) as error:
        recording.errors.insert(0, f"the run ended early: {type(error).__name__} {error}")
    result = summarize(recording, control_hz)
    (out / "result.json").write_text(json.dumps(result, indent=1) + "\n")
    print(*describe(result), f"The results are in {out}", sep="\n")
    if "latency_ms" in result:
        plot(recording, out / "latency.png")
    raise typer.Exit(0 if result["passed"] else 1)
