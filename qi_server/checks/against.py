"""The served actions against those of a recording, or of another server."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from websockets.exceptions import InvalidURI

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Floats, Signature
from qi_server import recording
from qi_server.checks.comparison import ROUNDING, Comparison, half_ranges, tolerance_for
from qi_server.checks.kernels import act
from qi_server.client import Connection, Refused, connect
from qi_server.policy import Policy
from qi_server.progress import Report
from qi_server.verify import encode

Message = Mapping[str, Any]
TIMEOUT = 300
"""In seconds. openpi compiles during its first call."""
INPUTS = {
    "state": "Check the statistics, the joints' order, and any joint that never moved in training.",
    "tokens": "Check the tokenizer, --lerobot-version and state_in_prompt.",
}
INPUT_TOLERANCE = 1e-3
SHUFFLES, DEVIATIONS = 500, 8


def read_latest(path: Path, calls: int) -> list[recording.Entry]:
    entries = list(deque((entry for entry in recording.read(path) if entry.actions is not None), calls))
    if not entries:
        raise LoadError(f"{path} holds no call that got actions")
    return entries


def check_recording(
    policy: Policy, path: Path, calls: int, tolerance: float | None, report: Report
) -> Comparison:
    entries, chunks = read_latest(path, calls), []
    for index, entry in enumerate(entries):
        report("Replaying", index, len(entries))
        # Qi's own replies were guided and limited. A training stack's are the model's alone.
        with _refusals(path):
            actions = (
                policy.infer(entry.message)["actions"]
                if entry.is_served
                else _unlimited(policy, entry.message)
            )
        chunks.append((actions, _checked(entry.actions, policy.reader.signature, path)))
    sources = ", ".join(sorted({f"{entry.source} in {entry.precision}" for entry in entries}))
    tolerance = tolerance or tolerance_for(policy.backend.precision, *(entry.precision for entry in entries))
    title = f"As served against the recording of {sources}, on {len(entries)} calls"
    ours, theirs = map(np.stack, zip(*chunks, strict=True))
    result = Comparison.of(title, policy.reader.signature, ours, theirs, tolerance)
    fault = next(filter(None, (_differing_input(policy, entry) for entry in entries)), "")
    return replace(result, note=fault, inputs_differ=bool(fault))


def _differing_input(policy: Policy, entry: recording.Entry) -> str:
    """Rounding has no part in these, so they show a mistake that moves the actions only a little."""
    if not entry.inputs:
        return ""
    arrays = encode(policy, [entry.message])[0].arrays
    for name, cause in INPUTS.items():
        # Padding is zeros, and the stacks keep more or less of it.
        sides = [np.ravel(inputs.get(name, ())) for inputs in (arrays, entry.inputs)]
        ours, theirs = (np.pad(side, (0, max(map(len, sides)) - len(side))) for side in sides)
        if not (same := np.isclose(ours, theirs, rtol=0, atol=INPUT_TOLERANCE)).all():
            index = same.argmin()
            values = f"{ours[index]:g} against {theirs[index]:g}"
            return f"The network's input {name!r} differs at {index}: {values}. {cause}"
    return ""


def check_server(
    policy: Policy,
    url: str,
    messages: Sequence[Message],
    samples: int,
    tolerance: float | None,
    report: Report,
) -> Comparison:
    signature = policy.reader.signature
    try:
        with connect(url, timeout=TIMEOUT) as server, _refusals(url):
            # openpi publishes no precision, and serves in bf16.
            precision = str(server.metadata.get("precision", "bf16"))
            tolerance = tolerance or tolerance_for(policy.backend.precision, precision)
            first, again = (_ask(server, messages[0], signature, url) for _ in range(2))
            takes_noise, chunks = np.array_equal(first, again), []
            for index, message in enumerate(messages):
                report(f"Asking {url}", index, len(messages))
                noises = np.random.default_rng(index).standard_normal(
                    (samples, *signature.noise_shape), np.float32
                )
                draws = [message] if takes_noise else [{**message, "noise": noise} for noise in noises]
                chunks.append(
                    [(_unlimited(policy, draw), _ask(server, draw, signature, url)) for draw in draws]
                )
    except (OSError, InvalidURI, Refused) as error:
        # openpi answers with a traceback, whose last line has the cause.
        raise LoadError(f"{url}: {str(error).strip().rpartition(chr(10))[2]!r:.300}") from error
    ours, theirs = np.moveaxis(np.array(chunks), 2, 0)
    title = f"As served against {url}, on {len(messages)} observations"
    if takes_noise:
        return Comparison.of(title, signature, ours[:, 0], theirs[:, 0], tolerance)
    return compare_means(title, signature, ours, theirs, tolerance)


def compare_means(
    title: str, signature: Signature, ours: Floats, theirs: Floats, tolerance: float
) -> Comparison:
    """For [observations, samples, horizon, joints], each side drawn with its own noise.

    Dealing the samples to the two sides at random shows how far apart chance alone puts their means.
    """
    samples, random = ours.shape[1], np.random.default_rng(0)
    pooled = np.concatenate([ours, theirs], 1)
    signs = np.tile(np.repeat([1, -1], samples) / samples, (len(ours), 1))

    def gaps(weights: Floats) -> Floats:
        return np.einsum("os,oshj->ohj", weights, pooled)

    chance = np.array([np.square(gaps(random.permuted(signs, axis=1))).mean((0, 1)) for _ in range(SHUFFLES)])
    error = np.sqrt(np.maximum(np.square(gaps(signs)).mean((0, 1)) - chance.mean(0), 0))
    limit = np.sqrt(np.square(tolerance * half_ranges(signature) + ROUNDING) + DEVIATIONS * chance.std(0))
    note = (
        f"The server draws its own noise, so the means of {samples} samples are compared. A difference below "
        "the limit cannot be seen; more --samples lower it, and a recording compares exactly."
    )
    return Comparison(title, signature, error, abs(gaps(signs)).max((0, 1)), limit, note)


def _unlimited(policy: Policy, message: Message) -> Floats:
    observation = policy.reader.read(message)
    actions = act(policy.model, policy.engine, [(observation, policy.model.processor.encode(observation))])[0]
    return policy.reader.signature.switched(actions)


def _ask(server: Connection, message: Message, signature: Signature, url: str) -> Floats:
    reply = server.infer(as_its_client_sends(message, signature))
    return _checked(reply.get("actions") if isinstance(reply, dict) else None, signature, url)


def as_its_client_sends(message: Message, signature: Signature) -> dict[str, Any]:
    """Qi takes nested keys and either layout of a frame; openpi's robots take one of each."""
    training = signature.robot.openpi if signature.robot else None
    sent: dict[str, Any] = {}
    for key, value in message.items():
        if training and training.channels_first and np.shape(value)[2:] == (3,):
            value = value.transpose(2, 0, 1)
        group, _, inner = key.partition("/")
        if training and inner and group in training.nested:
            sent.setdefault(group, {})[inner] = value
        else:
            sent[key] = value
    return sent


def _checked(actions: Any, signature: Signature, source: object) -> Floats:
    shape = (signature.horizon, signature.action_dim)
    if not isinstance(actions, np.ndarray) or actions.dtype.kind != "f" or actions.shape != shape:
        raise LoadError(
            f"{source} has actions of shape {list(np.shape(actions))}, and the model {list(shape)}"
        )
    return actions


@contextmanager
def _refusals(source: object) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise LoadError(f"{source} does not fit the model as it is served: {error}") from error
