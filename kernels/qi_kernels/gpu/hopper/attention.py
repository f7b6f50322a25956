"""Flash attention on the copy engine, with each block's scores computed during the previous one's softmax.

Blocks of keys are counted back from the last one. The block that sticks out then does so before the first key,
where the copy engine reads zeros, and nothing left by an earlier call is ever loaded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu.attention import LEAST_TOTAL, NO_PEAK, softmax_step
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.hopper import tiles


@gluon.jit
def _fetch(source, request, token, head, slots, full, slot, wanted):
    tiles.fetch(source, (request, token, head, 0), slots.index(slot), full.index(slot), wanted)


@gluon.jit
def _softmax(scores, first_key, limits, peak, total, H: gl.constexpr):
    at = first_key + tiles.index(scores, scores.shape[1], 1)
    # As unsigned numbers, places before the first key are beyond any limit.
    return softmax_step(scores, at.to(gl.uint32) < limits.to(gl.uint32), peak, total, H)


@gluon.jit(do_not_specialize=["tokens", "offset", "lead", "span"])
def attention(q, k, v, out, starts, log_totals, tokens, offset, lead, span, H: gl.constexpr, T: gl.constexpr):
    release_next(T.release == "start")
    KEY_HEADS: gl.constexpr = H.count // H.shared
    DIM: gl.constexpr = q.block_shape[3]
    ROWS: gl.constexpr = T.rows
    STAGES: gl.constexpr = T.stages
    split, request, key_head = gl.program_id(1), gl.program_id(2) // KEY_HEADS, gl.program_id(2) % KEY_HEADS
    first_token = gl.program_id(0) * (T.rows // H.shared)
    length, settled = offset, 0
    if starts is not None:
        length += gl.load(starts + request)
        settled = length - offset if H.settled else 0
    top = length - split * span - T.columns
    blocks = gl.cdiv(gl.minimum(span, gl.maximum(length - split * span, 0)), T.columns)
    queries, queries_full = tiles.ring(q, 1, T.rows, DIM), tiles.barriers(1)
    keys, keys_full = tiles.ring(k, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    values, values_full = tiles.ring(v, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    hopper.fence_async_shared()
    for first in gl.static_range(STAGES):
        corner = top - first * T.columns
        ready = (first < max(blocks, 1)) & (corner + T.columns <= settled)
        _fetch(k, request, corner, key_head, keys, keys_full, first, ready)
        _fetch(v, request, corner, key_head, values, values_full, first, ready)

    await_inputs(True)
    release_next(T.release != "start")
    _fetch(q, request, first_token, key_head * H.shared, queries, queries_full, 0, True)
    for first in gl.static_range(STAGES):
        corner = top - first * T.columns
        fresh = (first < max(blocks, 1)) & (corner + T.columns > settled)
        _fetch(k, request, corner, key_head, keys, keys_full, first, fresh)
        _fetch(v, request, corner, key_head, values, values_full, first, fresh)

    blank, mixed = tiles.accumulator(T.rows, T.columns), tiles.accumulator(T.rows, DIM)
    ROW: gl.constexpr = gl.SliceLayout(1, blank.type.layout)
    MIXED_ROW: gl.constexpr = gl.SliceLayout(1, mixed.type.layout)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, mixed.type.layout, 2)
    row = gl.arange(0, T.rows, ROW)
    token = first_token + row // H.shared
    limits = gl.where(token < lead, length - tokens + lead, length)[:, None]
    peak, total = gl.full([ROWS], NO_PEAK, gl.float32, ROW), gl.full([ROWS], LEAST_TOTAL, gl.float32, ROW)
    mbarrier.wait(queries_full.index(0), 0)
    mbarrier.wait(keys_full.index(0), 0)
    scores = hopper.warpgroup_mma(queries.index(0), keys.index(0).permute((1, 0)), blank, use_acc=False)
    if (
        T.stages == 1
    ):  # A split is one block, so the weights can be normalised, which are fewer than the sums.
        weights, _, peak, total = _softmax(scores, top, limits, peak, total, H)
        weights = gl.convert_layout((weights * (1 / total)[:, None]).to(v.dtype), WEIGHTS)
        mbarrier.wait(values_full.index(0), 0)
        mixed = hopper.warpgroup_mma(weights, values.index(0), mixed, use_acc=False)
    else:
        for block in range(max(blocks, 1)):
            slot, following = block % T.stages, (block + 1) % T.stages
            refill, refill_at = block + T.stages < blocks, top - (block + T.stages) * T.columns
            mbarrier.wait(keys_full.index(following), (block + 1) // T.stages % 2, block + 1 < blocks)
            coming = keys.index(following).permute((1, 0))
            next_scores = hopper.warpgroup_mma(queries.index(0), coming, blank, use_acc=False, is_async=True)
            gl.thread_barrier()
            _fetch(k, request, refill_at, key_head, keys, keys_full, slot, refill)
            weights, decay, peak, total = _softmax(scores, top - block * T.columns, limits, peak, total, H)
            weights = gl.convert_layout(weights.to(v.dtype), WEIGHTS)
            mixed *= gl.convert_layout(decay, MIXED_ROW)[:, None]
            mbarrier.wait(values_full.index(slot), block // T.stages % 2)
            mixed = hopper.warpgroup_mma(weights, values.index(slot), mixed, is_async=True)
            mixed, scores, weights = hopper.warpgroup_mma_wait(0, (mixed, next_scores, weights))
            gl.thread_barrier()
            _fetch(v, request, refill_at, key_head, values, values_full, slot, refill)
        mixed *= gl.convert_layout(1 / total, MIXED_ROW)[:, None]

    tiles.store(out, (request, first_token, key_head * H.shared, split, 0), mixed, queries.index(0))
    if log_totals is not None:
        slots = (request * tokens + token) * H.count + key_head * H.shared + row % H.shared
        gl.store(log_totals + slots * gl.num_programs(1) + split, peak + gl.log2(total), token < tokens)
    tma.store_wait(0)
    queries_full._keep_alive()
    keys_full._keep_alive()
    values_full._keep_alive()
