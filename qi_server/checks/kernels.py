"""The served path against plain fp32, on this machine."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from qi_models.errors import LoadError
from qi_models.files import stamp
from qi_models.interface import WARM_UP_PROMPT, Call, Floats, Model, Observation
from qi_server.backend import Backend
from qi_server.checks.comparison import ROUNDING, Comparison, half_ranges, tolerance_for, worst_chunk
from qi_server.checks.scenes import make_scene
from qi_server.engine import Engine
from qi_server.observation import ObservationReader
from qi_server.verify import build_plain, run_calls

log = logging.getLogger(__name__)

ROUNDING_ALLOWANCE = 2
"""Times the error of plain bf16, which is how the training stacks serve."""
CODED_CALLS = 5
CODED_NOTE = (
    "In 8 bits the median call is judged: rounding can tip a policy that is torn between two motions."
)

Case = tuple[Observation, Call]


def act(
    model: Model, engine: Engine, cases: Sequence[Case], on_call: Callable[[int], None] | None = None
) -> Floats:
    """In the robot's units, before any limit."""
    chunks = []
    for index, (observation, call) in enumerate(cases):
        if on_call:
            on_call(index)
        with np.errstate(all="ignore"):
            chunks.append(model.processor.decode(run_calls(engine, [call])[0], observation))
    return np.stack(chunks)


def check_kernels(
    model: Model,
    engine: Engine,
    cases: Sequence[Case],
    tolerance: float | None = None,
    on_call: Callable[[int], None] | None = None,
) -> Comparison:
    exact = act(model, build_plain(model, engine.backend, torch.float32), cases, on_call)
    return _judge(model, engine.backend, cases, act(model, engine, cases), exact, tolerance)


def measure_cache(model: Model, uncached: Model, engine: Engine, cases: Sequence[Case]) -> Comparison:
    exact = act(uncached, build_plain(uncached, engine.backend, torch.float32), cases)
    title = (
        f"Reusing steps {list(model.reused_steps)} against every step in plain fp32, on {len(cases)} calls"
    )
    result = Comparison.of(title, model.processor.signature, act(model, engine, cases), exact, 0)
    note = "This is what the DiT cache costs. Only trying the task tells whether that is too much."
    return replace(result, limit=np.full_like(result.limit, np.inf), note=note, is_judged=False)


def _compare(
    title: str, model: Model, backend: Backend, actions: Floats, exact: Floats, tolerance: float
) -> Comparison:
    result = Comparison.of(title, model.processor.signature, actions, exact, tolerance)
    if not backend.ops.code:
        return result
    errors = [
        worst_chunk(chunk[None], expected[None]) for chunk, expected in zip(actions, exact, strict=True)
    ]
    return replace(result, error=np.median(errors, 0), note=CODED_NOTE)


def _judge(
    model: Model,
    backend: Backend,
    cases: Sequence[Case],
    actions: Floats,
    exact: Floats,
    tolerance: float | None = None,
) -> Comparison:
    signature = model.processor.signature
    title = f"{backend.precision} as served against plain fp32, on {len(cases)} calls"
    allowed = tolerance or tolerance_for(backend.precision)
    result = _compare(title, model, backend, actions, exact, allowed)
    if result.passed or tolerance or backend.precision == "fp32":
        return result
    # Some weights magnify rounding. That is no fault of the kernels, and random ones have no task to fail.
    code = backend.ops.code if model.random else None
    plain = act(model, build_plain(model, backend, torch.bfloat16, code), cases)
    rounding = (
        _compare("", model, backend, plain, exact, allowed).error if code else worst_chunk(plain, exact)
    )
    scales = half_ranges(signature)
    share = np.nan_to_num(rounding / (scales + ROUNDING), posinf=0).max()
    if ROUNDING_ALLOWANCE * share <= allowed:
        return result
    name = backend.precision if code else "bf16"
    return replace(
        result,
        limit=ROUNDING_ALLOWANCE * share * scales + ROUNDING,
        note=f"Plain {name} is itself off by {share:.1%} of half a joint's range, so twice that is allowed.",
    )


class StartupCheck:
    """One call through the whole served path, or a few in 8 bits. Plain fp32's answers are computed before
    the model takes its memory, and kept for later starts."""

    def __init__(self, model: Model, backend: Backend, reader: ObservationReader, cache_dir: Path) -> None:
        model, seeds = model.comparable, range(CODED_CALLS if backend.ops.code else 1)
        self._model, self._backend = model, backend
        prompt = reader.signature.made_up_prompt(WARM_UP_PROMPT)
        self._observations = [reader.read(make_scene(reader, seed, prompt)) for seed in seeds]
        self._calls = [model.processor.encode(observation) for observation in self._observations]
        self._path = cache_dir / "checks" / f"{_fingerprint(model, self._calls)}.npy"
        try:
            self._exact, self._is_fresh = np.load(self._path), False
        except (OSError, ValueError, EOFError):
            self._compute()

    def run(self, engine: Engine) -> None:
        model, precision = self._model, engine.backend.precision
        cases = list(zip(self._observations, self._calls, strict=True))
        lanes = np.stack([_act_in_every_lane(model, engine, case) for case in cases])
        kept = _compare(
            "", model, self._backend, self._furthest(lanes), self._expected(), tolerance_for(precision)
        )
        if not (kept.passed or self._is_fresh):  # What was kept never decides a failure.
            self._compute()
        result = _judge(model, self._backend, cases, self._furthest(lanes), self._expected())
        torch.cuda.empty_cache()
        if not result.passed:
            raise LoadError(
                f"the self-check failed: in {precision} against plain fp32, {result.worst()}. "
                "Try --precision bf16 or --kernels portable; qi verify lists every joint"
            )
        log.info("The self-check passed: at worst, %s", result.worst())

    def _furthest(self, lanes: Floats) -> Floats:
        """Each call's worst chunk, from [calls, lanes, horizon, joints]."""
        scales = half_ranges(self._model.processor.signature) + ROUNDING
        misses = np.square((lanes - self._expected()[:, None]) / scales).mean(2).max(2)
        return lanes[range(len(lanes)), misses.argmax(1)]

    def _expected(self) -> Floats:
        return np.stack([*map(self._model.processor.decode, self._exact, self._observations)])

    def _compute(self) -> None:
        self._exact = run_calls(build_plain(self._model, self._backend, torch.float32), self._calls)
        self._is_fresh = True
        torch.cuda.empty_cache()
        if self._model.files:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                np.save(self._path, self._exact)


def _act_in_every_lane(model: Model, engine: Engine, case: Case) -> Floats:
    """Each size of batch has kernels of its own."""
    (observation, call), outputs = case, list[Floats]()
    with engine.backend.active(), np.errstate(all="ignore"):
        for size in engine.batch_sizes:
            engine.upload(*[call] * size)
            outputs.extend(engine.run_batch(call.variant))
        return np.stack([model.processor.decode(output, observation) for output in outputs])


def _fingerprint(model: Model, calls: Sequence[Call]) -> str:
    facts = (
        version("qi-server"),
        stamp(model.files),
        model.steps,
        model.reused_steps,
        [c.variant for c in calls],
    )
    digest = hashlib.sha256(repr(facts).encode())
    for call in calls:
        for array in (*call.arrays.values(), *(part for frame in call.frames for part in frame)):
            digest.update(array.tobytes())
    return digest.hexdigest()[:24]
