"""`qi verify`: which checks run, and how their results are shown."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qi_models.errors import LoadError, RequestError
from qi_models.files import first_line
from qi_models.interface import Model
from qi_server.checks.against import check_recording, check_server, read_latest
from qi_server.checks.comparison import Comparison
from qi_server.checks.kernels import check_kernels, measure_cache
from qi_server.checks.scenes import make_scene
from qi_server.policy import Policy
from qi_server.progress import show_progress
from qi_server.recording import without_motion
from qi_server.tables import table
from qi_server.verify import is_plain

SCENES = 4


@dataclass(frozen=True)
class Plan:
    against: str | None = None
    observations: Path | None = None
    prompt: str | None = None
    calls: int = 100
    samples: int = 32
    tolerance: float | None = None
    uncached: Model | None = None
    """The same model without its DiT cache."""


def run_checks(policy: Policy, plan: Plan) -> list[Comparison]:
    try:
        return _run_checks(policy, plan)
    except torch.OutOfMemoryError as error:
        raise LoadError(f"too little memory for plain fp32 beside the model: {first_line(error)}") from error


def _run_checks(policy: Policy, plan: Plan) -> list[Comparison]:
    if plan.observations:
        entries = read_latest(plan.observations, plan.calls)
        messages = [
            without_motion(entry.message) for entry in entries[:: max(1, len(entries) // SCENES)][:SCENES]
        ]
    else:
        messages = [make_scene(policy.reader, seed, plan.prompt) for seed in range(SCENES)]
    model, results = policy.model.comparable, []
    try:
        observations = [policy.reader.read(message) for message in messages]
        cases = [(observation, model.processor.encode(observation)) for observation in observations]
    except RequestError as error:
        raise LoadError(f"{plan.observations or '--prompt'} does not fit the model: {error}") from error
    if policy.engine.graphs:
        # Each graph has kernels chosen for its own sizes.
        cases += [(observations[0], call) for call in model.processor.samples(observations[0])]

    with show_progress() as report:
        # The other side goes first, so that a wrong address or path is told before the long wait.
        if plan.against and "://" in plan.against:
            results.append(check_server(policy, plan.against, messages, plan.samples, plan.tolerance, report))
        elif plan.against:
            results.append(
                check_recording(policy, Path(plan.against).expanduser(), plan.calls, plan.tolerance, report)
            )
        own = check_kernels(
            model,
            policy.engine,
            cases,
            plan.tolerance,
            lambda done: report("Running plain torch", done, len(cases)),
        )
        if plan.uncached:
            results.append(measure_cache(model, plan.uncached, policy.engine, cases))
    if is_plain(policy.backend):
        own = own.noting("On a CPU in fp32 both sides run torch's own operations, so this shows little.")
    return [own, *results]


def as_json(results: list[Comparison]) -> dict[str, Any]:
    checks = [{"title": r.title, "passed": r.passed, "note": r.note, "joints": r.joints()} for r in results]
    return {"passed": all(result.passed for result in results), "checks": checks}


def as_text(results: list[Comparison]) -> Iterator[str]:
    columns = ("joint", "unit", "error", "limit", "largest")
    for result in results:
        verdict = "PASSED" if result.is_judged else "MEASURED"
        yield f"{verdict if result.passed else 'FAILED'}: {result.title}"
        rows = [
            [*(row[key] for key in columns), "" if row["passed"] else "too far"] for row in result.joints()
        ]
        yield from table([[*columns, ""], *rows])
        yield f"{result.note}\n" if result.note else ""
    if sum(result.is_judged for result in results) == 1:
        yield "This does not check cameras, statistics or the prompt. For those, compare with --against."
