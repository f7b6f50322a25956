"""Resize, pad and cut into patches, from the buffer that `qi_kernels.frames` lays out."""

import triton
import triton.language as tl

from qi_kernels.frames import PRECISION_BITS, Placement

FIELDS = tl.constexpr(len(Placement._fields))
BITS, ONE = tl.constexpr(PRECISION_BITS), tl.constexpr(2**PRECISION_BITS)


@triton.jit
def _weigh(value, weight, QUANTIZED: tl.constexpr):
    if QUANTIZED:
        weight = (weight * ONE).to(tl.int32)
    return value * weight


@triton.jit
def _settle(total, QUANTIZED: tl.constexpr):
    if QUANTIZED:
        total = tl.minimum(tl.maximum((total + ONE // 2) >> BITS, 0), 255)
    return total


@triton.jit(do_not_specialize=["lane_bytes", "first"])
def patchify(
    raw, ints, floats, lane_bytes, first, out, C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """`raw`, `ints` and `floats` are the same buffers, one for each request."""
    patch, frame, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane = request.to(tl.int64) * lane_bytes
    raw, ints, floats = raw + lane, ints + lane // 4, floats + lane // 4
    header = ints + (first + frame) * FIELDS
    filters, taps, pixels = floats + tl.load(header), tl.load(header + 1), tl.load(header + 2)
    row_stride, column_stride, channel_stride = tl.load(header + 3), tl.load(header + 4), tl.load(header + 5)
    is_float = tl.load(header + 6) != 0

    ACROSS: tl.constexpr = C.side // C.patch
    at = tl.arange(0, BLOCK)
    channel = at // (C.patch * C.patch)
    row_filter = filters + (patch // ACROSS * C.patch + at // C.patch % C.patch) * (taps + 1)
    column_filter = filters + (C.side + patch % ACROSS * C.patch + at % C.patch) * (taps + 1)
    top, left = tl.load(row_filter).to(tl.int32), tl.load(column_filter).to(tl.int32)
    inside = (top >= 0) & (left >= 0) & (channel < 3)

    total = tl.zeros((BLOCK,), tl.int32 if C.quantized else tl.float32)
    for down in range(taps):
        row_weight = tl.load(row_filter + 1 + down)
        line = tl.zeros_like(total)
        for across in range(taps):
            weight = tl.load(column_filter + 1 + across)
            source = (
                pixels
                + (top + down) * row_stride
                + (left + across) * column_stride
                + channel * channel_stride
            )
            needed = inside & (weight != 0) & (row_weight != 0)
            if C.quantized:
                value = tl.load(raw + source, needed, 0).to(tl.int32)
            elif is_float:
                value = tl.load(floats + source, needed, 0.0)
            else:
                value = tl.load(raw + source, needed, 0).to(tl.float32) / 255
            line += _weigh(value, weight, C.quantized)
        total += _weigh(_settle(line, C.quantized), row_weight, C.quantized)
    image = _settle(total, C.quantized).to(tl.float32) / (255 if C.quantized else 1) * 2 - 1
    image = tl.where(channel < 3, tl.where(inside, image, C.pad), 0.0)
    row = (request * tl.num_programs(1) + frame) * tl.num_programs(0) + patch
    tl.store(out + row * WIDTH + at, image, at < WIDTH)
