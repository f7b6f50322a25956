import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qi_server import options


def _print_script(asked: bool) -> None:
    if asked:
        typer.echo(files("qi_server.checks").joinpath("record_reference.py").read_text("utf-8"), nl=False)
        raise typer.Exit


def _share(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("it must be above 0, and at most 1")
    return value


@options.with_checkpoint_flags
def verify(
    model: options.Model,
    against: Annotated[
        str | None, Option(help="A recording, a --record folder, or the ws:// address of an openpi server.")
    ] = None,
    observations: Annotated[
        Path | None, Option(help="A recording whose observations to use, in place of made-up ones.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The task of the made-up observations.")] = None,
    calls: Annotated[
        int, Option(min=1, max=10_000, help="How many of a recording's latest calls to use.")
    ] = 100,
    samples: Annotated[
        int, Option(min=8, max=4096, help="Calls for each observation, to a server that draws its own noise.")
    ] = 32,
    tolerance: Annotated[
        float | None,
        Option(callback=_share, help="The error allowed, as a share of half a joint's range in training."),
    ] = None,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.Precision = None,
    steps: options.Steps = None,
    optional_cameras: Annotated[
        list[str] | None, Option("--optional-camera", help="As for qi serve. Repeatable.")
    ] = None,
    guidance_parallel: options.GuidanceParallel = None,
    tensor_parallel: options.TensorParallel = None,
    dit_cache: options.DitCache = None,
    kernels: options.Kernels = None,
    as_json: options.AsJson = False,
    script: Annotated[
        bool,
        Option(
            "--script",
            callback=_print_script,
            is_eager=True,
            help="Print the script that records a training stack.",
        ),
    ] = False,
    **checkpoint: object,
) -> None:
    """Check a model's actions on this machine. The status is 1 if they are wrong."""
    flags = dict(locals()) | checkpoint
    from qi_models.interface import Options
    from qi_models.registry import open_model
    from qi_server.checks import report
    from qi_server.policy import Policy
    from qi_server.settings import read_settings

    with options.command():
        settings = read_settings(config, flags | {"self_check": False})
        policy, every_step = Policy(model, settings), replace(Options.among(settings), dit_cache=False)
        uncached = open_model(model, every_step) if settings.dit_cache else None
        results = report.run_checks(
            policy, report.Plan(against, observations, prompt, calls, samples, tolerance, uncached)
        )
    typer.echo(
        json.dumps(report.as_json(results)) if as_json else "\n".join(report.as_text(results)).rstrip()
    )
    raise typer.Exit(0 if all(result.passed for result in results) else 1)
