"""Flash attention on the copy engine, with each block's scores computed during the previous one's softmax.

Blocks of keys are counted back from the last one. The block that sticks out then does so before the first key,
where the copy engine reads zeros, and nothing left by an earlier call is ever loaded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu.attention import UNSEEN, softmax_step
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.hopper import tiles


@gluon.jit
def _fetch(source, request, token, head, slots, full, slot, wanted):
    mbarrier.expect(full.index(slot), source.block_type.nbytes, wanted)
    target = slots.index(slot)._reinterpret(source.dtype, source.block_shape, source.layout)
    tma.async_copy_global_to_shared(source, [request, token, head, 0], full.index(slot), target, wanted)


@gluon.jit(do_not_specialize=["tokens", "offset", "lead", "span"])
def attention(q, k, v, starts, out, log_totals, tokens, offset, lead, span, H: gl.constexpr, T: gl.constexpr):
    release_next(T.early)
    KEY_HEADS: gl.constexpr = H.count // H.shared
    DIM: gl.constexpr = q.block_shape[3]
    ROWS: gl.constexpr = T.rows
    split, request, key_head = gl.program_id(1), gl.program_id(2) // KEY_HEADS, gl.program_id(2) % KEY_HEADS
    first_token = gl.program_id(0) * (T.rows // H.shared)
    length = offset
    if starts is not None:
        length += gl.load(starts + request)
    top = length - split * span - T.columns
    blocks = gl.cdiv(gl.minimum(span, gl.maximum(length - split * span, 0)), T.columns)
    queries, queries_full = tiles.ring(q, 1, T.rows, DIM), tiles.barriers(1)
    keys, keys_full = tiles.ring(k, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    values, values_full = tiles.ring(v, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    hopper.fence_async_shared()
    WARM: gl.constexpr = 1 if T.stages == 1 else 0
    if WARM:
        _fetch(k, request, top, key_head, keys, keys_full, 0, True)
        _fetch(v, request, top, key_head, values, values_full, 0, True)
        mbarrier.wait(keys_full.index(0), 0)
        mbarrier.wait(values_full.index(0), 0)

    await_inputs(True)
    release_next(not T.early)
    _fetch(q, request, first_token, key_head * H.shared, queries, queries_full, 0, True)
    STAGES: gl.constexpr = T.stages
    for first in gl.static_range(STAGES):
        _fetch(k, request, top - first * T.columns, key_head, keys, keys_full, first, first < blocks)
        _fetch(v, request, top - first * T.columns, key_head, values, values_full, first, first < blocks)

    blank, mixed = tiles.accumulator(T.rows, T.columns), tiles.accumulator(T.rows, DIM)
    ROW: gl.constexpr = gl.SliceLayout(1, blank.type.layout)
    MIXED_ROW: gl.constexpr = gl.SliceLayout(1, mixed.type.layout)
    limits = gl.where(
        first_token + tiles.index(blank, T.rows, 0) // H.shared < lead, length - tokens + lead, length
    )
    peak, total = gl.full([ROWS], UNSEEN, gl.float32, ROW), gl.zeros([ROWS], gl.float32, ROW)
    mbarrier.wait(queries_full.index(0), 0)
    mbarrier.wait(keys_full.index(0), WARM, blocks > 0)
    scores = hopper.warpgroup_mma(queries.index(0), keys.index(0).permute((1, 0)), blank, use_acc=False)
    for block in range(blocks):
        slot, following = block % T.stages, (block + 1) % T.stages
        refill, refill_at = block + T.stages < blocks, top - (block + T.stages) * T.columns
        if T.stages > 1:
            mbarrier.wait(keys_full.index(following), (block + 1) // T.stages % 2, block + 1 < blocks)
            coming = keys.index(following).permute((1, 0))
            next_scores = hopper.warpgroup_mma(queries.index(0), coming, blank, use_acc=False, is_async=True)
            gl.thread_barrier()
            _fetch(k, request, refill_at, key_head, keys, keys_full, slot, refill)
        at = top - block * T.columns + tiles.index(blank, T.columns, 1)
        weights, decay, peak, total = softmax_step(scores, (at >= 0) & (at < limits), peak, total, H)
        weights = gl.convert_layout(weights.to(v.dtype), gl.DotOperandLayout(0, mixed.type.layout, 2))
        mixed *= gl.convert_layout(decay, MIXED_ROW)[:, None]
        mbarrier.wait(values_full.index(slot), (block // T.stages + WARM) % 2)
        mixed = hopper.warpgroup_mma(weights, values.index(slot), mixed, is_async=True)
        if T.stages > 1:
            mixed, scores, weights = hopper.warpgroup_mma_wait(0, (mixed, next_scores, weights))
            gl.thread_barrier()
            _fetch(v, request, refill_at, key_head, values, values_full, slot, refill)
        else:
            mixed, weights = hopper.warpgroup_mma_wait(0, (mixed, weights))

    total = gl.maximum(total, 1.0)
    first_slot = (
        split * (gl.num_programs(2) // KEY_HEADS) + request
    ) * tokens * H.count + key_head * H.shared
    tile = tiles.coalesce((mixed * gl.convert_layout(1 / total, MIXED_ROW)[:, None]).to(v.dtype))
    rows, dims = tiles.index(tile, T.rows, 0), tiles.index(tile, DIM, 1)
    token = first_token + rows // H.shared
    gl.store(
        out + (first_slot + token * H.count + rows % H.shared) * H.dim + dims,
        tile,
        (token < tokens) & (dims < H.dim),
    )
    if log_totals is not None:
        row = gl.arange(0, T.rows, ROW)
        row_token = first_token + row // H.shared
        gl.store(
            log_totals + first_slot + row_token * H.count + row % H.shared,
            peak + gl.log2(total),
            row_token < tokens,
        )
    queries_full._keep_alive()
    keys_full._keep_alive()
    values_full._keep_alive()
