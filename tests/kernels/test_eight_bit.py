"""The kernels round to 8 bits as the reference does, so a run on a CPU shows what the rounding costs."""

import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.eight_bit import encode
from qi_kernels.ops import Ops, Weight
from qi_kernels.tuned import TunedOps
from tests.kernels.checking import DEVICE, ON_GPU, ORIN, check, draw, gpu, normed_values, weight

FP8, INT8 = torch.float8_e4m3fn, torch.int8


@pytest.fixture(
    params=[
        pytest.param((INT8, {"portable": True}), id="int8-portable"),
        pytest.param((INT8, {}), id="int8", marks=gpu),
        # The interpreter's own rounding to fp8 is wrong.
        pytest.param((FP8, {}), id="fp8", marks=gpu),
        pytest.param((FP8, {"sms": 16}), id="fp8-small", marks=gpu),
        pytest.param((FP8, {"portable": True}), id="fp8-portable", marks=gpu),
    ]
)
def tuned(request):
    code, traits = request.param
    if ON_GPU:
        return TunedOps(DEVICE, torch.bfloat16, Gpu.current(**traits), code)
    return TunedOps(DEVICE, torch.float32, ORIN, code)


def outliers(tokens, depth):
    """Rows and channels of very different sizes, that bf16 holds exactly."""
    return draw(1, 1, tokens, depth) * 2.0 ** (draw(2, 1, tokens, 1) * 3 + draw(3, depth) * 2).round()


def sizes(*on_gpu):
    cases = [
        (10, 160, 144, False),
        (80, 160, 192, True),
        *(pytest.param(*case, marks=gpu) for case in on_gpu),
    ]
    return pytest.mark.parametrize(("tokens", "width", "depth", "codes_inputs"), cases)


@sizes((10, 8192, 1024, False), (144, 1184, 1040, False), (528, 4352, 1152, True))
def test_gated_linear(tuned, tokens, width, depth, codes_inputs):
    def operation(ops):
        packed = ops.narrow(weight(ops, width, depth, paired=width), codes_inputs)
        assert packed.matrix.dtype == (ops.code if codes_inputs else INT8)
        return [ops.gated_linear(ops.norm(outliers(tokens, depth), torch.ones(depth, device=DEVICE)), packed)]

    check(tuned, operation)


@sizes((10, 1024, 4096, False), (25, 1072, 2064, False), (50, 1152, 1152, True), (528, 2048, 16384, True))
def test_add_linear(tuned, tokens, width, depth, codes_inputs):
    def operation(ops):
        x, packed = outliers(tokens, depth).to(ops.dtype), ops.narrow(weight(ops, width, depth), codes_inputs)
        stream = ops.add_linear(draw(10, 1, tokens, width), x, packed, 1 + draw(8, width))
        return [stream.values, normed_values(stream)]

    check(tuned, operation)


def test_a_stream_comes_with_its_codes(tuned):
    packed, x = tuned.narrow(weight(tuned, 1152, 192), True), outliers(20, 192).to(tuned.dtype)
    stream = tuned.add_linear_centered(None, x, packed, 1 + draw(8, 1152))
    codes, scales = encode(stream.scaled[0], tuned.code, tuned.rotation)
    torch.testing.assert_close(stream.coded.scales, scales)
    # The rotation's sums may differ in their last bit, and so fall on the other side of a tie.
    assert (stream.coded.codes.float() != codes.float()).float().mean() < 1e-3


@pytest.mark.parametrize("tokens", [16, 128])
def test_every_code_is_widened_exactly(tuned, tokens):
    codes = torch.arange(-128, 128, device=DEVICE, dtype=INT8)
    matrix = codes[:, None].repeat(1, 512)
    x = torch.eye(tokens, 512, device=DEVICE, dtype=tuned.dtype)[None]
    out = tuned.linear(x, Weight(matrix, scales=torch.ones(256, device=DEVICE)))
    assert torch.equal(out[0].float(), codes.float().expand(tokens, -1))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_rounding_hides_no_fault(tuned, fault):
    x = outliers(3, 192)
    x[0, 1, 77], x[0, 2] = fault, 0
    for ops in (tuned, Ops(DEVICE, torch.float32, tuned.code)):
        out = ops.linear(x.to(ops.dtype), ops.narrow(weight(ops, 128, 192), True))
        assert out[0].isfinite().sum(1).tolist() == [128, 0, 128]
