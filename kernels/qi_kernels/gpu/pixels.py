"""What comes before and after a convolution, in one pass over the pixels."""

import triton
import triton.language as tl

from qi_kernels.ops import PIXEL_EPSILON

EPSILON = tl.constexpr(PIXEL_EPSILON)


@triton.jit(do_not_specialize=["count"])
def pixels(
    x, out, bias, residual, scale, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = rows.to(tl.int64) * WIDTH + columns, (rows < count) & (columns < WIDTH)
    tile = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        tile += tl.load(bias + columns, columns < WIDTH)
    if residual is not None:
        tile += tl.load(residual + at, inside)
    if scale is not None:
        tile *= tl.rsqrt(tl.sum(tile * tile, 1) * (1 / WIDTH) + EPSILON)[:, None]
        tile *= tl.load(scale + columns, columns < WIDTH)
        tile *= tl.sigmoid(tile)
    tl.store(out + at, tile, inside)
