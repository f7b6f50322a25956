"""To and from 8 bits, inside other kernels."""

import triton
import triton.language as tl

from qi_kernels import eight_bit

GROUP, LEAST_PEAK = tl.constexpr(eight_bit.GROUP), tl.constexpr(eight_bit.LEAST_PEAK)
ROUNDER = tl.constexpr(1.5 * 2**23)
"""A small number added to this is rounded to an integer, which is then the sum's lowest bits."""

# Two codes to two bf16, without the hardware's slow conversions: 128 plus the low seven bits, less
# 128 or 256, as the sign bit says.
_PAIR = """
    prmt.b32 {out}, codes, 0x43, {bytes};
    and.b32 signs, {out}, 0xFF80FF80;
    and.b32 {out}, {out}, 0xFF7FFF7F;
    fma.rn.bf16x2 {out}, signs, minus_one, {out};
"""
WIDEN = tl.constexpr(
    "{ .reg .b32 codes, signs, minus_one; mov.b32 codes, $2; mov.b32 minus_one, 0xBF80BF80;"
    f"{_PAIR.format(out='$0', bytes=0x4140)}{_PAIR.format(out='$1', bytes=0x4342)} }}"
)


@triton.jit
def widen(weights, DTYPE: tl.constexpr):
    """Exactly, to the inputs' type."""
    if weights.dtype.is_int8() and DTYPE.is_bf16():
        wide = tl.inline_asm_elementwise(WIDEN, "=r,=r,r", [weights], tl.bfloat16, True, 4)
    else:
        wide = weights.to(DTYPE)
    return wide


@triton.jit
def store_coded(values, factor, row, buffers, WIDTH: tl.constexpr):
    """`values * factor` is one whole row, with zeros beyond `WIDTH`."""
    CODE: tl.constexpr = buffers.out_codes.dtype.element_ty
    GROUPS: tl.constexpr = values.numel // GROUP
    within = tl.arange(0, GROUP)
    values = tl.reshape(values, (GROUPS, GROUP))
    if buffers.rotation is not None:
        rotation = tl.load(buffers.rotation + within[:, None] * GROUP + within[None, :])
        values = tl.dot(values, rotation, input_precision="ieee")
    values = values.to(tl.float32)
    # Compared as integers, a NaN is the largest. It then reaches the output by way of the scale.
    peak = tl.max(tl.abs(values).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    scale = tl.where(peak < LEAST_PEAK, LEAST_PEAK, peak) * (1 / (127 if CODE.is_int8() else 448))
    values *= tl.div_rn(1.0, scale)
    if CODE.is_int8():
        values = (values + ROUNDER).to(tl.int32, bitcast=True)
    columns = tl.arange(0, GROUPS)[:, None] * GROUP + within[None, :]
    tl.store(buffers.out_codes + row * WIDTH + columns, values.to(CODE), columns < WIDTH)
    tl.store(buffers.out_scales + row, scale * factor)
