"""One step of a flow model's integration."""

import triton
import triton.language as tl

from qi_kernels.gpu.dependent import await_inputs, release_next


@triton.jit
def flow_step(
    x, velocity, target, pull, stride, out, rounded,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_next(DEPENDENT)
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, live = row * WIDTH + columns, columns < WIDTH
    await_inputs(DEPENDENT)
    share = tl.load(pull + row)
    held = tl.load(x + at, live) * (1 - share) + tl.load(target + at, live) * share
    moved = held + tl.load(stride + row) * tl.load(velocity + at, live)
    tl.store(out + at, moved, live)
    tl.store(rounded + at, moved, live)
