"""The `qi` command. What needs torch is imported inside each command, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qi_server import options
from qi_server.commands.bench import bench
from qi_server.commands.doctor import doctor
from qi_server.commands.eval import evaluate
from qi_server.commands.export import export
from qi_server.commands.inspect import inspect
from qi_server.commands.ros import ros
from qi_server.commands.verify import verify

app = typer.Typer(
    help="A real-time policy server for robots.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@options.with_checkpoint_flags
def serve(
    model: options.Model,
    config: options.Config = None,
    host: Annotated[str | None, Option(help="The address to bind. The default is 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="The default is 8000; 0 takes a free one.")] = None,
    rest_port: Annotated[int | None, Option(help="Also serve REST, on this port.")] = None,
    grpc_port: Annotated[int | None, Option(help="Also serve gRPC.")] = None,
    lerobot_port: Annotated[int | None, Option(help="Also serve LeRobot's async client.")] = None,
    groot_port: Annotated[int | None, Option(help="Also serve GR00T's ZeroMQ client.")] = None,
    replicas: Annotated[int | None, Option(help="Serve on so many GPUs, through Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, Option(help="HOST:PORT of the Ray cluster for them. Without it, this machine is used.")
    ] = None,
    seed: Annotated[int | None, Option(help="Start each connection's noise from this seed.")] = None,
    allow_unauthenticated: Annotated[
        bool | None, Option("--allow-unauthenticated", help="Serve beyond loopback without QI_API_KEY.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    steps: options.Steps = None,
    max_batch: Annotated[
        int | None, Option(help="Run up to so many waiting requests together. The default is 1.")
    ] = None,
    optional_cameras: Annotated[
        list[str] | None,
        Option("--optional-camera", help="A camera that observations may leave out. Repeatable."),
    ] = None,
    guidance_parallel: options.GuidanceParallel = None,
    tensor_parallel: options.TensorParallel = None,
    dit_cache: options.DitCache = None,
    warm_start: options.WarmStart = None,
    predict_frames: Annotated[
        bool | None, Option("--predict-frames", help="Load what a world model needs to send future frames.")
    ] = None,
    weight_updates: Annotated[
        bool | None,
        Option("--weight-updates", help="Reload the weights on SIGHUP. It reserves memory for a copy."),
    ] = None,
    onnx_providers: Annotated[
        list[str] | None,
        Option("--onnx-provider", help="For an export: ONNX Runtime's execution provider. Repeatable."),
    ] = None,
    kernels: options.Kernels = None,
    self_check: Annotated[
        bool | None,
        Option("--self-check/--no-self-check", help="Check the actions at start-up. On by default."),
    ] = None,
    record: Annotated[Path | None, Option(help="A folder in which to keep the latest calls.")] = None,
    **checkpoint: object,
) -> None:
    """Serve a model over WebSocket."""
    flags = dict(locals()) | checkpoint
    from qi_server.daemon import run_daemon
    from qi_server.settings import read_settings

    with options.command():
        run_daemon(model, read_settings(config, flags))


for subcommand in (bench, inspect, verify, doctor, export, ros):
    app.command()(subcommand)
app.command("eval")(evaluate)


@app.command()
def models(as_json: options.AsJson = False) -> None:
    """List the model families."""
    from qi_models.registry import families

    with options.command():
        found = families().values()
    rows = [{"name": f.name, "summary": f.summary, "shapes": list(f.shapes)} for f in found]
    lines = (f"{f.name}: {f.summary}\n    shapes for qi bench: {', '.join(f.shapes)}" for f in found)
    print(json.dumps(rows) if as_json else "\n".join(lines))


@app.command()
def demo(
    gif: Annotated[
        Path | None, Option(help="Serve a world model, and write its predicted frames here.")
    ] = None,
) -> None:
    """Serve the built-in policy, drive it with a client, and print what happened."""
    from qi_server.demo import run_demo, run_frames_demo

    with options.command():
        if gif:
            run_frames_demo(gif)
        else:
            run_demo()
