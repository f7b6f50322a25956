"""Each tuned operation against its reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qi_kernels import frames
from qi_kernels.delta import DeltaRule, Memory
from qi_kernels.device import Gpu
from qi_kernels.ops import ACTIVATIONS, Ops, Span, pick
from qi_kernels.tactics import Tactic
from qi_kernels.tuned import TunedOps
from qi_models.resize import letterbox, pillow_bicubic, torch_bilinear
from tests.kernels.checking import DEVICE, ON_GPU, ORIN, check, draw, gpu, normed, normed_values, weight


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


def sizes(*on_gpu):
    """batch, tokens, width, depth: ragged ones on both sides of 64 rows, then real ones."""
    cases = [(1, 10, 96, 72), (2, 41, 160, 1096), *(pytest.param(*case, marks=gpu) for case in on_gpu)]
    return pytest.mark.parametrize(("batch", "tokens", "width", "depth"), cases)


@sizes(
    (2, 256, 4304, 1152),
    (1, 50, 32, 1024),
    (1, 10, 32, 1024),
    (1, 25, 1072, 1000),
    (1, 32, 7, 1024),
    (3, 1500, 1152, 1024),
)
def test_linear(tuned, batch, tokens, width, depth):
    check(
        tuned, lambda ops: [ops.linear(normed(ops, batch, tokens, depth), weight(ops, width, depth), "gelu")]
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(tuned, activation):
    def operation(ops):
        x, gated = normed(ops, 1, 10, 72), weight(ops, 96, 72, paired=96)
        return [ops.linear(x, weight(ops, 96, 72), activation), ops.gated_linear(x, gated, activation)]

    check(tuned, operation)


@sizes((1, 10, 8192, 1024), (1, 50, 8192, 1024), (1, 528, 32768, 2048))
def test_gated_linear(tuned, batch, tokens, width, depth):
    def operation(ops):
        return [ops.gated_linear(normed(ops, batch, tokens, depth), weight(ops, width, depth, paired=width))]

    check(tuned, operation)


def add(method, per_row, batch, tokens, width, depth):
    moment = (draw(15, batch, tokens) * 9).int() % 3 if per_row else 1

    def operation(ops):
        x, packed = draw(7, batch, tokens, depth).to(ops.dtype), weight(ops, width, depth, (3,)).at(moment)
        scale, gate = pick(1 + draw(8, 3, width), moment), pick(draw(9, 3, width), moment)
        stream = getattr(ops, method)(1 + draw(10, batch, tokens, width), x, packed, scale, gate, epsilon=0.1)
        return [stream.values, normed_values(stream)]

    return operation


@sizes(
    (1, 10, 1024, 4096), (1, 25, 1072, 1000), (1, 51, 1024, 2048), (1, 528, 2048, 16384), (3, 256, 1152, 4304)
)
@pytest.mark.parametrize("per_row", [False, True])
def test_add_linear(tuned, per_row, batch, tokens, width, depth):
    check(tuned, add("add_linear", per_row, batch, tokens, width, depth))


@sizes((1, 32, 1024, 7), (1, 32, 1024, 3072), (1, 98, 3072, 14336))
def test_add_linear_centered(tuned, batch, tokens, width, depth):
    check(tuned, add("add_linear_centered", batch > 1, batch, tokens, width, depth))


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "key_heads", "dim", "depth", "is_normed"),
    [
        (2, 10, 8, 1, 16, 72, False),
        (1, 70, 0, 1, 32, 64, False),
        (2, 9, 6, 2, 32, 64, True),
        (1, 9, 3, 0, 32, 64, False),
        pytest.param(1, 10, 8, 1, 256, 1024, False, marks=gpu),
        pytest.param(1, 51, 8, 1, 256, 1024, False, marks=gpu),
        pytest.param(1, 528, 8, 1, 256, 2048, False, marks=gpu),
        pytest.param(1, 50, 15, 5, 64, 720, False, marks=gpu),
        pytest.param(1, 170, 16, 8, 128, 2048, True, marks=gpu),
    ],
)
def test_rotary_qkv(tuned, batch, tokens, heads, key_heads, dim, depth, is_normed):
    positions, scales = tokens + 40, 1 + draw(16, heads + key_heads, dim) if is_normed else None
    span = Span(torch.tensor([7, 30][:batch], dtype=torch.int32, device=DEVICE), 3)

    def operation(ops):
        cache = draw(11, batch, positions, 2 * key_heads, dim).to(ops.dtype)
        x, packed = (
            normed(ops, batch, tokens, depth),
            weight(ops, (heads + 2 * key_heads) * dim, depth, paired=dim),
        )
        q = ops.rotary_qkv(x, packed, draw(12, 2, positions, dim // 2), cache, span, scales, 0.1)
        return [result for result in (q, cache) if result.numel()]

    check(tuned, operation)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim", "depth", "parts"),
    [
        (2, 10, 3, 24, 72, 3),
        (1, 70, 2, 32, 64, 2),
        pytest.param(1, 32, 24, 128, 1024, 3, marks=gpu),
        pytest.param(1, 144, 24, 128, 3072, 2, marks=gpu),
    ],
)
def test_normed_qkv(tuned, batch, tokens, heads, dim, depth, parts):
    scales, angles = (
        1 + draw(16, parts - 1, heads * dim),
        draw(12, tokens, dim // 2, 2) if parts == 3 else None,
    )

    def operation(ops):
        cache = draw(11, batch, tokens + 9, 2, heads, dim).to(ops.dtype)
        x, packed = normed(ops, batch, tokens, depth), weight(ops, parts * heads * dim, depth)
        q = ops.normed_qkv(x, packed, scales, angles, cache[:, 4 : 4 + tokens])
        return [result for result in (q, cache) if result.numel()]

    check(tuned, operation)


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "dim", "keys", "lengths", "lead", "causal"),
    [
        (11, 8, 1, 16, 150, [130, 20], 1, False),
        (70, 2, 2, 72, 70, None, 0, False),
        (66, 4, 1, 32, 90, [63], 0, False),
        (20, 6, 2, 48, 100, [70, 0], 0, True),
        (80, 2, 1, 16, 150, [66], 0, True),
        pytest.param(10, 8, 1, 256, 539, [513], 0, False, marks=gpu),
        pytest.param(51, 8, 1, 256, 1019, [968], 1, False, marks=gpu),
        pytest.param(528, 8, 1, 256, 528, [515], 0, False, marks=gpu),
        pytest.param(256, 16, 16, 72, 256, None, 0, False, marks=gpu),
        pytest.param(32, 24, 24, 128, 130, None, 0, False, marks=gpu),
        pytest.param(170, 16, 8, 128, 200, [3], 0, True, marks=gpu),
        pytest.param(50, 16, 4, 256, 3500, [3300, 9], 0, False, marks=gpu),
        pytest.param(2100, 16, 4, 256, 2200, [0], 0, True, marks=gpu),
        pytest.param(1100, 32, 8, 128, 1300, [1200, 1101], 0, False, marks=gpu),
        pytest.param(1100, 16, 16, 64, 1100, None, 0, False, marks=gpu),
    ],
)
def test_attend(tuned, tokens, heads, key_heads, dim, keys, lengths, lead, causal):
    batch = len(lengths) if lengths else 2
    seen = lengths and Span(torch.tensor(lengths, dtype=torch.int32, device=DEVICE), 5)
    own = seen._replace(offset=2) if causal else None
    cache = draw(13, batch, keys, 2, key_heads, dim)
    for request, length in enumerate(lengths or ()):
        cache[request, length + (2 + tokens if causal else 5) :] = torch.nan

    def operation(ops):
        k, v = cache.to(ops.dtype).unbind(2)
        return [
            ops.attend(draw(14, batch, tokens, heads, dim, spread=2).to(ops.dtype), k, v, seen, lead, own)
        ]

    check(tuned, operation)


@pytest.mark.parametrize(("tokens", "dim", "keys"), [(9, 16, 70), pytest.param(50, 256, 3400, marks=gpu)])
def test_attend_gated(tuned, tokens, dim, keys):
    seen = Span(torch.tensor([keys - tokens - 2], dtype=torch.int32, device=DEVICE), tokens)

    def operation(ops):
        q, (k, v) = draw(14, 1, tokens, 4, dim).to(ops.dtype), draw(13, 2, 1, keys, 2, dim).to(ops.dtype)
        return [ops.attend_gated(q, k, v, draw(15, 1, tokens, 4 * dim).to(ops.dtype), seen)]

    check(tuned, operation)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim", "keys"),
    [(2, 20, 3, 96, 80), pytest.param(1, 32, 24, 128, 144, marks=gpu)],
)
def test_attend_counted(tuned, batch, tokens, heads, dim, keys):
    log_counts = (draw(17, batch, keys) * 2).round().abs().log()

    def operation(ops):
        k, v = draw(13, batch, keys, 2, heads, dim).to(ops.dtype).unbind(2)
        return [ops.attend_counted(normed(ops, batch, tokens, heads * dim), k, v, log_counts)]

    check(tuned, operation)


def test_a_product_of_several_bands():
    tuned = TunedOps(DEVICE, torch.float16, ORIN)
    tuned.choose = lambda _: Tactic("portable", 128, 64, 32)
    x, packed = draw(0, 1, 2300, 32).half(), weight(tuned, 96, 32)
    expected = Ops(DEVICE, torch.float16).linear(x, packed)
    torch.testing.assert_close(tuned.linear(x, packed), expected, rtol=0, atol=0.01)


def test_what_the_kernels_cannot_address_is_refused():
    tuned = TunedOps(torch.device("meta"), torch.bfloat16, ORIN)
    with pytest.raises(torch.OutOfMemoryError, match="lower max_batch"):
        tuned.linear(tuned.empty(64, 2048, 64), tuned.pack(tuned.empty(16384, 64)))


@pytest.mark.parametrize("alike", [pytest.param(False, marks=gpu), True])
@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "key_dim", "value_dim"),
    [(35, 2, 1, 16, 32), pytest.param(700, 32, 16, 128, 128, marks=gpu)],
)
def test_gated_delta(tuned, alike, tokens, heads, key_heads, key_dim, value_dim):
    """A plain wall gives keys that are all alike, which is the worst case for solving a chunk."""
    channels = 2 * key_heads * key_dim + heads * value_dim
    rates = draw(2, heads).exp() / 50
    rule = DeltaRule(draw(1, 4, channels), rates, draw(3, heads), 1 + draw(4, value_dim), key_heads)
    x = draw(5, 2, tokens, channels + heads * value_dim + 64)
    x = x[:, :1] + x / 10 if alike else x
    lengths = torch.tensor([tokens - 3, 2], dtype=torch.int32, device=DEVICE)

    def operation(ops):
        rows = x.to(ops.dtype)
        memory = Memory(draw(6, 2, heads, key_dim, value_dim), draw(7, 2, 3, channels).to(ops.dtype))
        whole, padded = ops.gated_delta(rows, rule), ops.gated_delta(rows, rule, memory, lengths)
        following = ops.gated_delta(rows[:, -1:].contiguous(), rule, memory)
        return [whole, padded[0, :-3], following, *memory]

    check(tuned, operation)


@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), 1), ((3, 3), 2), ((3, 3, 3), 1)])
def test_convolve(tuned, kernel, stride):
    def operation(ops):
        packed = ops.pack(draw(4, 40, *kernel, 24, spread=0.1), draw(5, 40))
        x, residual = (
            draw(7, 2, 6, 10, 24).to(ops.dtype),
            draw(10, 2, 6 // stride, 10 // stride, 40).to(ops.dtype),
        )
        return [
            ops.convolve(x, packed, 1 + draw(8, 24), residual, stride),
            ops.convolve(x, packed, stride=stride),
        ]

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
    filter = pillow_bicubic if quantized else torch_bilinear
    buffer = np.full((2, frames.buffer_bytes(1)), 255, np.uint8)
    written = [frames.Frame(image, letterbox(*image.shape[:2], side, filter)) for image in images]
    for lane, its_frames in zip(buffer, (written, written[::-1]), strict=True):
        assert frames.FrameWriter(lane).write(its_frames) == frames.used_bytes(written)
    buffer = torch.from_numpy(buffer).to(DEVICE)

    got = TunedOps(DEVICE, torch.float32, replace(ORIN, portable=True)).patchify(buffer, 2, canvas, 1)
    torch.testing.assert_close(
        got, Ops(DEVICE, torch.float32).patchify(buffer, 2, canvas, 1), atol=1e-6, rtol=0
    )
