"""The `qi` command. What needs torch is imported inside each command, so that `--help` is quick."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qi_server.options import (
    AsJson,
    BaseModel,
    Config,
    Device,
    Kernels,
    LeRobotVersion,
    Model,
    Precision,
    Preset,
    Statistics,
    Steps,
    Tokenizer,
    command,
)

app = typer.Typer(
    help="A real-time policy server for robots.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def serve(
    model: Model,
    config: Config = None,
    host: Annotated[str | None, Option(help="The address to bind. The default is 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="The default is 8000; 0 takes a free one.")] = None,
    allow_unauthenticated: Annotated[
        bool | None, Option("--allow-unauthenticated", help="Serve beyond loopback without QI_API_KEY.")
    ] = None,
    preset: Preset = None,
    tokenizer: Tokenizer = None,
    device: Device = None,
    precision: Precision = None,
    steps: Steps = None,
    optional_cameras: Annotated[
        list[str] | None,
        Option("--optional-camera", help="A camera that observations may leave out. Repeatable."),
    ] = None,
    lerobot_version: LeRobotVersion = None,
    statistics: Statistics = None,
    base_model: BaseModel = None,
    kernels: Kernels = None,
    self_check: Annotated[
        bool | None,
        Option("--self-check/--no-self-check", help="Check the actions at start-up. On by default."),
    ] = None,
    record: Annotated[Path | None, Option(help="A folder in which to keep the latest calls.")] = None,
) -> None:
    """Serve a model over WebSocket."""
    flags = dict(locals())
    from qi_server.daemon import run_daemon
    from qi_server.settings import read_settings

    with command():
        run_daemon(model, read_settings(config, flags))


@app.command()
def bench(
    model: Model,
    shape: Annotated[str | None, Option(help="A workload for a random model; see `qi models`.")] = None,
    config: Config = None,
    preset: Preset = None,
    tokenizer: Tokenizer = None,
    device: Device = None,
    precision: Precision = None,
    steps: Steps = None,
    lerobot_version: LeRobotVersion = None,
    statistics: Statistics = None,
    base_model: BaseModel = None,
    kernels: Kernels = None,
    sms: Annotated[
        int | None, Option(help="Use only this many of the GPU's SMs, as a stand-in for a Jetson.")
    ] = None,
    frame: Annotated[
        str | None, Option(help="The frames' size, such as 640x480. The default is the model's.")
    ] = None,
    calls: Annotated[int, Option(min=1, help="Timed calls.")] = 500,
    as_json: AsJson = False,
) -> None:
    """Time a model, from frames in host memory to actions in host memory."""
    flags = dict(locals())
    from qi_server.bench import run_bench
    from qi_server.settings import read_settings

    size = re.fullmatch(r"(\d{1,4})x(\d{1,4})", frame or "")
    if frame and not size:
        raise typer.BadParameter("write it as WIDTHxHEIGHT", param_hint="--frame")
    with command():
        result = run_bench(
            model, read_settings(config, flags), shape, calls, (int(size[2]), int(size[1])) if size else None
        )
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        print(f"{key:16} {value:.4g}" if isinstance(value, float) else f"{key:16} {value}")


@app.command()
def models(as_json: AsJson = False) -> None:
    """List the model families."""
    from qi_models.registry import FAMILIES

    rows = [{"name": f.name, "summary": f.summary, "shapes": list(f.shapes)} for f in FAMILIES.values()]
    lines = (
        f"{f.name:6} {f.summary}\n       shapes for qi bench: {', '.join(f.shapes)}"
        for f in FAMILIES.values()
    )
    print(json.dumps(rows) if as_json else "\n".join(lines))


@app.command()
def demo() -> None:
    """Serve a small model, drive it with a client, and print what happened."""
    from qi_server.demo import run_demo

    with command():
        run_demo()
