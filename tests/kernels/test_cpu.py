"""The CPU's operations against their reference, at sizes that take the faster way."""

import pytest
import torch

from qi_kernels.cpu import FUSED, CpuOps
from qi_kernels.ops import Ops, Span
from tests.kernels.checking import TOLERANCES, draw

CPU = torch.device("cpu")


@pytest.fixture(params=[dtype for dtype in (torch.float32, torch.bfloat16) if CpuOps.runs(dtype)], ids=str)
def check(request):
    def check(operation):
        expected, got = (
            operation(ops).float() for ops in (Ops(CPU, torch.float32), CpuOps(CPU, request.param))
        )
        assert got.shape == expected.shape
        assert (got - expected).norm() / expected.norm() < TOLERANCES[request.param]

    return check


def values(ops, seed, *shape, spread=1.0):
    return draw(seed, *shape, spread=spread).to(CPU, ops.dtype)


@pytest.mark.parametrize("which", [1, torch.tensor([[2, 0, 1]])], ids=["one bias", "picked"])
@pytest.mark.parametrize("activation", FUSED)
def test_linear(check, activation, which):
    def project(ops):
        weight = ops.narrow(ops.pack(values(ops, 0, 272, 256, spread=1 / 16), values(ops, 1, 3, 272)), False)
        assert weight.matrix.is_mkldnn == isinstance(ops, CpuOps)
        return ops.linear(values(ops, 2, 1, 3, 256), weight.at(which), activation)

    check(project)


def test_norm(check):
    check(lambda ops: torch.stack(ops.norm(values(ops, 0, 2, 3, 40), 1 + draw(1, 40).cpu(), 0.5)[:2]))


def test_attention_among_many_tokens(check):
    check(lambda ops: ops.attend(*values(ops, 0, 2, 512, 3, 2, 24).unbind(2)))


@pytest.mark.parametrize(("seen", "causal"), [(7, None), (7, 7), (3, 0), (0, 0)])
def test_attention_to_some_keys(check, seen, causal):
    def attend(ops):
        k, v = values(ops, 1, 1, 14, 4, 64).index_fill(1, torch.tensor([12, 13]), torch.nan).chunk(2, 2)
        spans = (None if end is None else Span(torch.tensor([end - 2]), 2) for end in (seen, causal))
        return ops.attend(values(ops, 0, 1, 5, 6, 64), k, v, next(spans), causal=next(spans))

    check(attend)
