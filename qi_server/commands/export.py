"""`qi export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qi_models.errors import LoadError
from qi_models.extras import needing_extra
from qi_server import options


@options.with_checkpoint_flags
def export(
    model: options.Model,
    onnx: Annotated[bool, Option("--onnx", help="As ONNX, which is the only format.")] = False,
    out: Annotated[Path, Option(help="A new or empty folder.")] = Path("onnx-export"),
    config: options.Config = None,
    steps: options.Steps = None,
    optional_cameras: Annotated[
        list[str] | None, Option("--optional-camera", help="As for qi serve.")
    ] = None,
    dit_cache: options.DitCache = None,
    **checkpoint: object,
) -> None:
    """Write a model's network for other runtimes, and check it in ONNX Runtime."""
    flags = dict(locals()) | checkpoint
    from qi_models.interface import Options
    from qi_server.settings import read_settings

    with options.command():
        if not onnx:
            raise LoadError("name the format: qi export MODEL --onnx")
        with needing_extra("onnx", "qi export --onnx"):
            from qi_models.exports.writer import write_export
        error = write_export(model, Options.among(read_settings(config, flags)), out.expanduser())
    typer.echo(f"Wrote {out}. In ONNX Runtime its relative error is {error:.1e}.")
