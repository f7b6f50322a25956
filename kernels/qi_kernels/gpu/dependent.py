"""Dependent launch: a kernel starts while earlier ones run, and waits only when it needs their results.

Every kernel launched this way must call `await_inputs`, and write nothing before it: then each wait also
covers all the kernels before the last.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release_next(DEPENDENT: tl.constexpr):
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    if DEPENDENT:
        gdc_wait()


@triton.jit
def prefetch(pointers):
    """Draw lines into the L2 cache. It is coherent, so this is safe even for data not yet written."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )
