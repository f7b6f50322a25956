"""`qi inspect`: what a checkpoint is and what it expects, from its small files and its tensors' headers."""

from collections.abc import Iterator
from typing import Any

from qi_models.interface import Options, Ranges
from qi_models.registry import open_model
from qi_server.backend import PRECISIONS, WORKING_SHARE
from qi_server.observation import ObservationReader
from qi_server.ranges import StateWatch
from qi_server.robots import Joint, describe_actions, describe_state
from qi_server.settings import Settings
from qi_server.tables import table

SNIPPET = """\
import os

import numpy as np
from qi_server.client import connect

observation = {{
{fields}
}}
with connect({url!r}, api_key=os.environ.get("QI_API_KEY"){trust}) as policy:
    actions = policy.infer(observation)["actions"]
print(actions.shape)
"""


def describe_model(name: str, settings: Settings) -> dict[str, Any]:
    model = open_model(name, Options.among(settings))
    signature = model.processor.signature
    reader = ObservationReader(signature)
    StateWatch(signature)  # For its warning about units.
    actions = _joints(describe_actions(signature), signature.action_range)
    return {
        "family": model.family,
        "format": model.format,
        "parameters": model.parameters,
        "memory_bytes": {
            precision: round(model.parameters * dtype.itemsize * (1 + WORKING_SHARE))
            for precision, dtype in PRECISIONS.items()
        },
        "steps": model.steps,
        "continues": model.continues,
        "draws": model.draws,
        "horizon": signature.horizon,
        "action_dim": signature.action_dim,
        "action_space": signature.robot.actions.space if signature.robot else None,
        "default_prompt": signature.default_prompt,
        "prompts": list(signature.prompts),
        "keeps_proportions": any(camera.keeps_proportions for camera in signature.cameras),
        "inputs": reader.inputs(),
        "state": _joints(describe_state(signature), signature.state_range),
        "actions": [
            joint | {"relative": index in model.processor.relative} for index, joint in enumerate(actions)
        ],
        "snippet": _snippet(reader, settings),
    }


def as_text(facts: dict[str, Any]) -> Iterator[str]:
    memory = ", ".join(f"{size / 1e9:.3g} GB in {name}" for name, size in facts["memory_bytes"].items())
    yield f"{facts['family']}, {facts['format']}: {facts['parameters']:,} parameters in memory"
    yield f"It needs {memory}."
    work = "after {steps} steps" if facts["draws"] else "in at most {steps} tokens"
    yield f"A chunk is {{horizon}} actions of {{action_dim}} values, {work}.".format_map(facts)
    yield f"\nInputs. Frames are RGB, and of any size{' in these proportions' * facts['keeps_proportions']}."
    rows = [[key, v["dtype"], v["shape"], "optional" * v["optional"]] for key, v in facts["inputs"].items()]
    default, choices = facts["default_prompt"], " or ".join(map(repr, facts["prompts"]))
    yield from table([*rows, ["prompt", "text", "", f"by default {default!r}" if default else choices]])
    for part in ("state", "actions"):
        yield f"\n{part.capitalize()}, with the usual range in training"
        yield from table(
            [
                ["joint", "unit", "low", "high", ""],
                *(
                    [*(joint[key] for key in ("name", "unit", "low", "high")), _remark(joint)]
                    for joint in facts[part]
                ),
            ]
        )
    yield f"\nA client for `qi serve` with the same options:\n\n{facts['snippet']}"


def _remark(joint: dict[str, Any]) -> str:
    remarks = {
        "never moved": joint["low"] is not None and joint["low"] == joint["high"],
        "range of the offset that Qi adds to the state": joint.get("relative"),
    }
    return "; ".join(remark for remark, applies in remarks.items() if applies)


def _joints(joints: list[Joint], ranges: Ranges) -> list[dict[str, Any]]:
    ends = ranges or [(None, None)] * len(joints)
    return [
        {"name": name, "unit": unit, "low": low, "high": high}
        for (name, unit), (low, high) in zip(joints, ends, strict=True)
    ]


def _snippet(reader: ObservationReader, settings: Settings) -> str:
    signature, values = reader.signature, {}
    state = [float(f"{(low + high) / 2:.3g}") for low, high in signature.state_range] or [
        0.0
    ] * signature.state_dim
    for key, array in reader.inputs().items():
        if array["dtype"] == "uint8":
            values[key] = f"np.zeros({tuple(array['shape'])}, np.uint8)"
        else:
            (size,) = array["shape"]
            values[key], state = f"np.array({state[:size]}, np.float32)", state[size:]
    values["prompt"] = repr(signature.default_prompt or signature.made_up_prompt("pick up the cup"))
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    host = f"[{host}]" if ":" in host else host
    return SNIPPET.format(
        fields="\n".join(f"    {key!r}: {value}," for key, value in values.items()),
        url=f"{'wss' if settings.tls_cert else 'ws'}://{host}:{settings.port}",
        trust=f", ca_file={str(settings.tls_cert)!r}" if settings.tls_cert else "",
    )
