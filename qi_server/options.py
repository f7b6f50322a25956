"""What the subcommands of `qi` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from qi_models.errors import LoadError
from qi_server.logs import start_logging

Model = Annotated[str, Argument(help="A folder, a .pt file, a hub id, gs://..., demo, or random:FAMILY.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu or cuda.")]
Precision = Annotated[
    str | None, Option(help="fp32, bf16, fp16, fp8 or int8. The default is bf16 on a GPU, fp32 on a CPU.")
]
Steps = Annotated[
    int | None, Option(help="Denoising steps. Any but the checkpoint's own changes the actions.")
]
GuidanceParallel = Annotated[
    bool | None,
    Option("--guidance-parallel", help="Cosmos3: give each branch of guidance its own GPUs."),
]
TensorParallel = Annotated[int | None, Option(help="Cosmos3: split each layer over so many GPUs.")]
DitCache = Annotated[
    bool | None, Option("--dit-cache", help="Reuse 4 of 10 denoising steps. It changes the actions.")
]
WarmStart = Annotated[
    int | None,
    Option(help="Start each chunk from the last, of which the robot plays so many actions. It changes them."),
]
Kernels = Annotated[str | None, Option(help="auto (the default), or portable for those that Orin runs.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
CHECKPOINT_FLAGS: dict[str, Any] = {
    "preset": Annotated[
        str | None,
        Option(
            help="A robot (libero, droid, aloha, robotwin, unitree_g1, waymo, FILE.toml) or an openpi config."
        ),
    ],
    "tokenizer": Annotated[
        Path | None, Option(help="A SentencePiece model, a tokenizer.json, or a folder with one.")
    ],
    "lerobot_version": Annotated[
        str | None, Option(help="0.4 or 0.5: which trained a checkpoint whose files do not tell.")
    ],
    "statistics": Annotated[
        str | None,
        Option(help="Which set of statistics, where a checkpoint has several; for a .pt, their file."),
    ],
    "base_model": Annotated[
        str | None,
        Option(help="The base of a PEFT adapter, where it is not at the place that the adapter names."),
    ],
    "embodiment": Annotated[
        str | None,
        Option(help="GR00T: the embodiment's tag, if the checkpoint has several. MiniCPM: its number."),
    ],
    "action_tokenizer": Annotated[Path | None, Option(help="pi0-FAST: the folder of its FAST tokenizer.")],
    "variant": Annotated[str | None, Option(help="base, joint or idm: which a FastWAM .pt was trained as.")],
    "shift": Annotated[
        float | None, Option(help="The shift of a world model's step schedule; FastWAM's .pt needs it.")
    ],
    "planner": Annotated[
        str | None, Option(help="Qwen-Drive: sft (the default), sft-reasoning, or rl, which always reasons.")
    ],
    "guidance": Annotated[
        float | None, Option(help="Cosmos3: the scale of its text guidance. Any but 3 changes the actions.")
    ],
    "prompt_format": Annotated[
        str | None, Option(help="Cosmos3: text or json, as the checkpoint was trained.")
    ],
}
"""What a checkpoint's files may not tell."""

Command = TypeVar("Command", bound=Callable[..., None])


def with_checkpoint_flags(function: Command) -> Command:
    """Typer then offers them, and passes them as the function's `**checkpoint`."""
    *own, _ = signature(function).parameters.values()
    added = (
        Parameter(n, Parameter.KEYWORD_ONLY, default=None, annotation=a) for n, a in CHECKPOINT_FLAGS.items()
    )
    function.__annotations__ |= CHECKPOINT_FLAGS
    vars(function)["__signature__"] = Signature([*own, *added])
    return function


@contextmanager
def command() -> Iterator[None]:
    """Starts the log, and ends a `LoadError` in one line and status 1."""
    start_logging()
    try:
        yield
    except LoadError as error:
        typer.echo(f"qi: {error}", err=True)
        raise typer.Exit(1) from None
