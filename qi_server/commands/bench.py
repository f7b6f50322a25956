"""The flags of `qi bench`, and its report for people."""

import json
import re
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from qi_server import options


@options.with_checkpoint_flags
def bench(
    model: options.Model,
    shape: Annotated[str | None, Option(help="A workload for a random model; see `qi models`.")] = None,
    config: options.Config = None,
    device: options.Device = None,
    precision: options.Precision = None,
    steps: options.Steps = None,
    dit_cache: options.DitCache = None,
    kernels: options.Kernels = None,
    sms: Annotated[int | None, Option(help="Use only this many SMs, as a stand-in for a Jetson.")] = None,
    frame: Annotated[
        str | None, Option(help="The frames' size, such as 640x480, if not the model's.")
    ] = None,
    batch: Annotated[int | None, Option(min=1, help="Time so many observations at once.")] = None,
    calls: Annotated[int, Option(min=1, help="Timed calls.")] = 500,
    ladder: Annotated[
        bool, Option("--ladder", help="Also time plain torch, eagerly and as a graph.")
    ] = False,
    as_json: options.AsJson = False,
    **checkpoint: object,
) -> None:
    """Time a model, from frames in host memory to actions in host memory."""
    flags = dict(locals()) | checkpoint | {"max_batch": batch}
    from qi_server.bench.run import run_bench
    from qi_server.settings import read_settings

    size = re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", frame or "")
    if frame and not size:
        raise typer.BadParameter("write it as WIDTHxHEIGHT", param_hint="--frame")
    height_width = (int(size[2]), int(size[1])) if size else None
    with options.command():
        result = run_bench(model, read_settings(config, flags), shape, calls, height_width, ladder)
    if as_json:
        print(json.dumps(result))
    else:
        _report(result)


def _report(result: dict[str, Any]) -> None:
    stages = result.pop("stages", None)
    for key, value in result.items():
        print(f"{key:16} {_text(value)}")
    if not stages:
        return
    table = Table("stage", *next(iter(stages.values())), box=None, pad_edge=False)
    for name, row in stages.items():
        table.add_row(name, *map(_text, row.values()))
    print()
    Console(width=120).print(table)
    print("\nThe Thor and Orin floors are estimates, from operations and bytes.")


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(part)}" for key, part in value.items())
    if isinstance(value, tuple):
        return " to ".join(map(_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
