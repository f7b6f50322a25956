"""The first layer at which a model differs from its reference, which may be any torch module.

Neither side needs hooks of its own. A projection is known by its weights, and its inputs are compared: they
are the one thing that folding norms and fusing projections leave as they were. Rows are matched by value, so
their order and the reference's padding do not matter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qi_kernels.ops import Activation, Ops, Stream, Weight
from qi_models.interface import Call, Model
from qi_server.backend import Backend
from qi_server.engine import Engine
from qi_server.verify import run_calls

TOLERANCE = 1e-3
"""Of a row, relative to its length."""
LIKENESS = 0.9
"""Centring a matrix changes it less than this cosine allows."""
SAMPLED_ROWS = 16


class Difference(NamedTuple):
    module: str
    """The reference's projection whose input differs."""
    run: int
    """Of that projection, from 0: for an action network, the step."""
    error: float
    last_equal: str | None

    def __str__(self) -> str:
        since = f"after the input of {self.last_equal}" if self.last_equal else "in or before the first layer"
        fault = f"The input of {self.module} is off by {self.error:.2g} in its run {self.run}"
        return f"{fault}. The fault lies {since}."


def first_difference(
    model: Model, call: Call, reference: nn.Module, run: Callable[[], object]
) -> Difference | None:
    """`run` gives the reference the observation that `call` encodes, in fp32."""
    linears = {name: module for name, module in reference.named_modules() if isinstance(module, nn.Linear)}
    theirs: dict[nn.Module, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks, torch.no_grad():
        for module in linears.values():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda module, x: theirs[module].append(_rows(x[0])))
            )
        run()

    ran = {name: module for name, module in linears.items() if module in theirs}
    runs: dict[str, int] = defaultdict(int)
    last_equal = None
    for matrix, ours in _trace(model, call):
        if name := next((name for name, module in ran.items() if _are_alike(matrix, module.weight)), None):
            expected = torch.cat(theirs[ran[name]]).double()
            ours = ours[:, : expected.shape[1]].double()
            error = float((torch.cdist(ours, expected).amin(1) / ours.norm(dim=1).clamp(min=1e-9)).max())
            if not error <= TOLERANCE:
                return Difference(name, runs[name], error, last_equal)
            runs[name], last_equal = runs[name] + 1, name
    if not last_equal:
        raise ValueError("the model and the reference share no projection; do they have the same weights?")
    return None


class _TracingOps(Ops):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.seen: list[tuple[Tensor, Tensor]] = []

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        if isinstance(x, Tensor):  # A stream still lacks its norm's shift.
            self.seen.append((weight.matrix, _rows(x)))
        return super().linear(x, weight, activation)


def _trace(model: Model, call: Call) -> Iterator[tuple[Tensor, Tensor]]:
    """Each projection's matrix and input rows, without padding: the rows that other padding would change."""
    ops = _TracingOps()
    engine = Engine(model.build(ops), Backend(ops, "fp32"), len(model.processor.signature.cameras))
    run_calls(engine, [call])
    first, ops.seen, arrays = ops.seen, [], dict(call.arrays)
    if "tokens" in arrays:
        spare = engine.inputs["tokens"].numel() - arrays["tokens"].size
        arrays["tokens"] = np.pad(arrays["tokens"], (0, spare), constant_values=1)
    run_calls(engine, [call._replace(arrays=arrays)])
    for (matrix, rows), (_, again) in zip(first, ops.seen, strict=True):
        yield matrix, rows[torch.isclose(rows, again, rtol=0, atol=0, equal_nan=True).all(1)]


def _rows(x: Tensor) -> Tensor:
    return x.detach().flatten(0, -2).to("cpu", torch.float32, copy=True)


def _are_alike(ours: Tensor, theirs: Tensor) -> bool:
    """Ours may have more columns, of zeros."""
    if len(ours) != len(theirs) or ours.shape[1] < theirs.shape[1]:
        return False
    ours, theirs = ours[:SAMPLED_ROWS], theirs[:SAMPLED_ROWS].detach().to(ours)
    padded = F.pad(theirs, (0, ours.shape[1] - theirs.shape[1]))
    return bool(F.cosine_similarity(ours.flatten(), padded.flatten(), 0).abs() > LIKENESS)
