"""Each tuned operation against its fp32 reference, with every candidate: on a GPU, or in the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qi_kernels import frames
from qi_kernels.device import Gpu
from qi_kernels.ops import Ops, Span, pick
from qi_kernels.tuned import TunedOps
from qi_models.resize import letterbox, pillow_bilinear, torch_bilinear

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ORIN = Gpu("Orin", 87, 16, 163 * 1024)
# A few roundings of each type. The interpreter cannot do bf16.
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5}
gpu = pytest.mark.gpu


@pytest.fixture(
    params=[
        pytest.param((torch.bfloat16, {}), id="bf16", marks=gpu),
        pytest.param((torch.bfloat16, {"sms": 8}), id="bf16-small", marks=gpu),
        pytest.param((torch.bfloat16, {"portable": True}), id="bf16-portable", marks=gpu),
        pytest.param((torch.float16, {}), id="fp16"),
        pytest.param((torch.float32, {}), id="fp32"),
    ]
)
def tuned(request):
    dtype, traits = request.param
    return TunedOps(DEVICE, dtype, Gpu.current(**traits) if ON_GPU else ORIN)


def draw(seed, *shape, spread=1.0):
    """Values that bf16 holds exactly, so that both sides start from the same numbers."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * spread
    return values.bfloat16().float().to(DEVICE)


def check(tuned, operation):
    """The site under test is the last that `operation` visits."""
    expected = operation(Ops(DEVICE, torch.float32))
    operation(tuned)
    site = list(tuned.visited)[-1]
    for tactic in tuned.candidates(site):
        tuned.tactics[site] = tactic
        # Memory that the allocator hands out next holds NaN, so an element that is never written shows.
        poison = [torch.full_like(tensor, torch.nan) for tensor in expected * 4]
        del poison
        for got, wanted in zip(operation(tuned), expected, strict=True):
            assert got.shape == wanted.shape
            assert (got.float() - wanted).norm() / wanted.norm() < TOLERANCES[tuned.dtype], tactic


def normed(ops, batch, tokens, width):
    # Rows of very different sizes, so that a wrong row's norm shows.
    return ops.norm(
        draw(1, batch, tokens, width) * 2.0 ** (draw(2, batch, tokens, 1) * 2).round(),
        1 + draw(3, width, spread=0.2),
    )


def weight(ops, width, depth, bias_shape=(), scaled=False, paired=0):
    scales = 1 + draw(6, width, spread=0.2) if scaled else None
    return ops.pack(
        draw(4, width, depth, spread=depth**-0.5), draw(5, *bias_shape, width), scales, paired=paired
    )


def sizes(*on_gpu):
    """batch, tokens, width, depth: ragged ones on both sides of 64 rows, then real ones."""
    cases = [(1, 10, 96, 72), (2, 41, 160, 1096), *(pytest.param(*case, marks=gpu) for case in on_gpu)]
    return pytest.mark.parametrize(("batch", "tokens", "width", "depth"), cases)


@sizes((2, 256, 4304, 1152), (1, 50, 32, 1024), (1, 10, 32, 1024), (1, 25, 1072, 1000))
@pytest.mark.parametrize("activation", ["none", "gelu", "silu"])
def test_linear(tuned, activation, batch, tokens, width, depth):
    check(
        tuned,
        lambda ops: [ops.linear(normed(ops, batch, tokens, depth), weight(ops, width, depth), activation)],
    )


@sizes((1, 10, 8192, 1024), (1, 50, 8192, 1024), (1, 528, 32768, 2048))
def test_gated_linear(tuned, batch, tokens, width, depth):
    def operation(ops):
        return [
            ops.gated_linear(
                normed(ops, batch, tokens, depth), weight(ops, width, depth, scaled=True, paired=width)
            )
        ]

    check(tuned, operation)


@sizes(
    (1, 10, 1024, 4096), (1, 25, 1072, 1000), (1, 51, 1024, 2048), (1, 528, 2048, 16384), (3, 256, 1152, 4304)
)
@pytest.mark.parametrize("per_row", [False, True])
def test_add_linear(tuned, per_row, batch, tokens, width, depth):
    moment = (draw(15, batch, tokens) * 9).int() % 3 if per_row else 1

    def operation(ops):
        x, packed = draw(7, batch, tokens, depth).to(ops.dtype), weight(ops, width, depth, (3,)).at(moment)
        scale, gate = pick(1 + draw(8, 3, width), moment), pick(draw(9, 3, width), moment)
        stream = ops.add_linear(draw(10, batch, tokens, width), x, packed, scale, gate)
        if stream.squares is None:
            return [stream.values, stream.scaled]
        return [
            stream.values,
            stream.scaled * (stream.squares.sum(0) / width + 1e-6).rsqrt().view(batch, tokens, 1),
        ]

    check(tuned, operation)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim", "depth"),
    [
        (2, 10, 8, 16, 72),
        (1, 70, 0, 32, 64),
        pytest.param(1, 10, 8, 256, 1024, marks=gpu),
        pytest.param(1, 51, 8, 256, 1024, marks=gpu),
        pytest.param(1, 528, 8, 256, 2048, marks=gpu),
    ],
)
def test_rotary_qkv(tuned, batch, tokens, heads, dim, depth):
    positions = tokens + 40
    span = Span(torch.tensor([7, 30][:batch], dtype=torch.int32, device=DEVICE), 3)

    def operation(ops):
        cache = draw(11, batch, positions, 2, dim).to(ops.dtype)
        packed = weight(ops, (heads + 2) * dim, depth, paired=dim)
        q = ops.rotary_qkv(
            normed(ops, batch, tokens, depth), packed, draw(12, 2, positions, dim // 2), cache, span
        )
        return [q, cache] if heads else [cache]

    check(tuned, operation)


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "dim", "keys", "lengths", "lead"),
    [
        (11, 8, 1, 16, 150, [130, 20], 1),
        (70, 2, 2, 72, 70, None, 0),
        (66, 4, 1, 32, 90, [63], 0),
        pytest.param(10, 8, 1, 256, 539, [513], 0, marks=gpu),
        pytest.param(51, 8, 1, 256, 1019, [968], 1, marks=gpu),
        pytest.param(528, 8, 1, 256, 528, [515], 0, marks=gpu),
        pytest.param(256, 16, 16, 72, 256, None, 0, marks=gpu),
    ],
)
def test_attend(tuned, tokens, heads, key_heads, dim, keys, lengths, lead):
    batch = len(lengths) if lengths else 2
    seen = lengths and Span(torch.tensor(lengths, dtype=torch.int32, device=DEVICE), 5)
    cache = draw(13, batch, keys, 2, key_heads, dim)
    for request, length in enumerate(lengths or ()):
        cache[request, length + 5 :] = torch.nan

    def operation(ops):
        k, v = cache.to(ops.dtype).unbind(2)
        return [ops.attend(draw(14, batch, tokens, heads, dim, spread=2).to(ops.dtype), k, v, seen, lead)]

    check(tuned, operation)


def test_flow_step(tuned):
    x, velocity, target = (draw(seed, 2, 5, 24) for seed in range(3))
    pull, stride = draw(3, 2, 5, 1).clamp(0, 1), draw(4, 2, 5, 1)
    expected, _ = Ops(DEVICE, torch.float32).flow_step(x, velocity, target, pull, stride)
    moved, rounded = tuned.flow_step(x, velocity.to(tuned.dtype), target, pull, stride)
    torch.testing.assert_close(moved, expected)
    assert torch.equal(rounded, moved.to(tuned.dtype))


@pytest.mark.parametrize("quantized", [True, False])
@pytest.mark.parametrize(
    ("side", "shapes"),
    [
        (28, [(45, 80), (33, 20), (28, 28)]),
        pytest.param(224, [(720, 1280), (225, 100), (224, 224)], marks=gpu),
    ],
)
def test_patchify(side, shapes, quantized):
    canvas = frames.Canvas(side, 14, pad=-3.0, quantized=quantized)
    images = [np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    images[1] = np.ascontiguousarray(images[1].transpose(2, 0, 1)).transpose(1, 2, 0)
    if not quantized:
        images[0] = images[0].astype(np.float32) / 256
    filter = pillow_bilinear if quantized else torch_bilinear
    buffer = np.full(frames.buffer_bytes(1), 255, np.uint8)
    frames.FrameWriter(buffer).write(
        [frames.Frame(image, letterbox(*image.shape[:2], side, filter)) for image in images]
    )
    buffer = torch.from_numpy(buffer).to(DEVICE)

    got = TunedOps(DEVICE, torch.float32, replace(ORIN, portable=True)).patchify(buffer, 3, canvas)
    torch.testing.assert_close(got, Ops(DEVICE, torch.float32).patchify(buffer, 3, canvas), atol=1e-6, rtol=0)
