"""Where a call's time goes: stage by stage beside the floors, and rung by rung from plain torch."""

import timeit
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from qi_kernels.frames import Canvas
from qi_kernels.graphs import capture, median_ms
from qi_kernels.ops import Ops
from qi_models.interface import Call
from qi_server.backend import Backend
from qi_server.bench.floors import BOARDS, Rates, count_work
from qi_server.engine import Engine
from qi_server.policy import Policy

REPEATS = 15


def time_stages(policy: Policy, call: Call) -> dict[str, Any]:
    backend, engine, rows = policy.backend, policy.engine, {}
    work = count_work(policy.model, call.variant, backend.ops)
    with backend.active():
        rates = _measure_rates(backend)
        engine.upload(call)
        value = engine.frames
        for name, stage in engine.network.stages(engine.inputs, call.variant).items():
            rows[name] = {
                "ms": _device_ms(backend, partial(stage, value)),
                "floor_ms": rates.floor_ms(work[name]),
                "gflop": sum(part.operations for part in work[name]) / 1e9,
                "gb": sum(part.bytes for part in work[name]) / 1e9,
            } | {f"{board}_floor_ms": its.floor_ms(work[name]) for board, its in BOARDS.items()}
            value = stage(value)
    rows["total"] = {column: sum(row[column] for row in rows.values()) for column in rows[name]}
    return {"rates": asdict(rates), "stages": rows}


def time_ladder(policy: Policy, call: Call) -> dict[str, float]:
    """Milliseconds from uploaded inputs to the output. It loads a second copy of the weights."""
    backend = replace(policy.backend, ops=_PlainOps(policy.backend.ops))
    backend.require_room(policy.model.parameters)

    def rung(engine: Engine) -> float:
        engine.upload(call)
        return _wall_ms(partial(engine.run, call.variant))

    with backend.active():
        plain = Engine(policy.model.build(backend.ops), backend, len(call.frames))
        ladder = {"eager": rung(plain)}
        if backend.gpu:
            plain.capture([call], lambda *_: None)
            ladder |= {"graph": rung(plain), "tuned": rung(policy.engine)}
    return ladder


class _PlainOps(Ops):
    """All but the resize, whose reference reads sizes on the host and so cannot be captured."""

    def __init__(self, served: Ops) -> None:
        super().__init__(served.device, served.dtype, served.code)
        self._served = served

    def patchify(self, frames: Tensor, count: int, canvas: Canvas, first: int = 0) -> Tensor:
        return self._served.patchify(frames, count, canvas, first)


def _measure_rates(backend: Backend) -> Rates:
    """From a large product, and from a copy that no cache holds, counting bytes read and written."""
    side, size = (4096, 2**28) if backend.gpu else (256, 2**24)
    matrix = torch.randn(side, side, device=backend.ops.device, dtype=backend.ops.dtype)
    source = torch.ones(size // 4, device=backend.ops.device)
    product_ms, copy_ms = (_device_ms(backend, run) for run in (lambda: matrix @ matrix.T, source.neg))
    return Rates(2 * side**3 / product_ms / 1e9, 2 * size / copy_ms / 1e6)


def _device_ms(backend: Backend, run: Callable[[], object]) -> float:
    run()
    return median_ms(capture(run), REPEATS) if backend.gpu else _wall_ms(run)


def _wall_ms(run: Callable[[], object]) -> float:
    return 1e3 * median(timeit.repeat(run, number=1, repeat=REPEATS))
