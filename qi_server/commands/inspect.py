import json

import typer

from qi_server.options import (
    ActionTokenizer,
    AsJson,
    BaseModel,
    Config,
    Embodiment,
    Guidance,
    LeRobotVersion,
    Model,
    Planner,
    Preset,
    PromptFormat,
    Shift,
    Statistics,
    Tokenizer,
    Variant,
    command,
)


def inspect(
    model: Model,
    config: Config = None,
    preset: Preset = None,
    tokenizer: Tokenizer = None,
    lerobot_version: LeRobotVersion = None,
    statistics: Statistics = None,
    base_model: BaseModel = None,
    embodiment: Embodiment = None,
    action_tokenizer: ActionTokenizer = None,
    variant: Variant = None,
    shift: Shift = None,
    planner: Planner = None,
    guidance: Guidance = None,
    prompt_format: PromptFormat = None,
    as_json: AsJson = False,
) -> None:
    """Say what a checkpoint is, expects and needs, without loading its weights."""
    flags = dict(locals())
    from qi_server.description import as_text, describe_model
    from qi_server.settings import read_settings

    with command():
        facts = describe_model(model, read_settings(config, flags))
    typer.echo(json.dumps(facts) if as_json else "\n".join(as_text(facts)).rstrip())
