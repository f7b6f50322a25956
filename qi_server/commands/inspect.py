import json

import typer

from qi_server import options


@options.with_checkpoint_flags
def inspect(
    model: options.Model,
    config: options.Config = None,
    as_json: options.AsJson = False,
    **checkpoint: object,
) -> None:
    """Say what a checkpoint is, expects and needs, without loading its weights."""
    flags = dict(locals()) | checkpoint
    from qi_server.description import as_text, describe_model
    from qi_server.settings import read_settings

    with options.command():
        facts = describe_model(model, read_settings(config, flags))
    typer.echo(json.dumps(facts) if as_json else "\n".join(as_text(facts)).rstrip())
