"""Flash attention on the copy engine, with each block's scores computed during the previous one's softmax.

Blocks of keys are counted back from the last. The block that sticks out then does so before the first key,
where the copy engine reads zeros, and nothing left by an earlier call is ever loaded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qi_kernels.gpu.attention import LEAST_TOTAL, NO_PEAK, Reach, hide, key_limits, softmax_step
from qi_kernels.gpu.dependent import await_inputs, release_next
from qi_kernels.gpu.hopper import tiles
from qi_kernels.gpu.hopper.tiles import LINE


@gluon.jit
def _fetch_parts(source, corner, slot, full, first, last):
    """A block of keys or values arrives in parts, so that earlier passes' need not wait for the rest."""
    request, key, head = corner
    KEYS: gl.constexpr = source.block_shape[1]
    PARTS: gl.constexpr = slot.shape[0] // KEYS
    lines = slot._reinterpret(source.dtype, [slot.shape[1] // LINE * PARTS, KEYS, LINE], slot.layout)
    for part in range(first, last):
        for line in gl.static_range(slot.shape[1] // LINE):
            target = lines.index(line * PARTS + part)._reinterpret(
                source.dtype, source.block_shape, source.layout
            )
            tma.async_copy_global_to_shared(
                source, (request, key + part * KEYS, head, line * LINE), full, target
            )


@gluon.jit
def _begin(source, corner, slot, full, parts):
    mbarrier.expect(full, slot.numel * 2)
    _fetch_parts(source, corner, slot, full, 0, parts)


@gluon.jit
def _softmax(scores, first_key, common, limits, peak, total, H: gl.constexpr, T: gl.constexpr):
    columns = tiles.index(scores, scores.shape[1], 1)
    return softmax_step(hide(scores, first_key, columns, common, limits, H, T), peak, total, H)


@gluon.jit(do_not_specialize=[*Reach._fields, "span"])
def attention(
    q, k, v, out, sight, log_totals, tokens, offset, lead, own_offset, span, H: gl.constexpr, T: gl.constexpr
):
    release_next(True)
    KEY_HEADS: gl.constexpr = H.count // H.shared
    DIM: gl.constexpr = q.block_shape[3]
    ROWS: gl.constexpr = T.rows
    STAGES: gl.constexpr = T.stages
    split, request, key_head = gl.program_id(1), gl.program_id(2) // KEY_HEADS, gl.program_id(2) % KEY_HEADS
    first_token = gl.program_id(0) * (T.rows // H.shared)
    blank, mixed = tiles.accumulator(T.rows, T.columns), tiles.accumulator(T.rows, DIM)
    ROW: gl.constexpr = gl.SliceLayout(1, blank.type.layout)
    row = gl.arange(0, T.rows, ROW)
    token = first_token + row // H.shared
    reach = Reach(tokens, offset, lead, own_offset)
    settled, common, length, limits = key_limits(request, token, sight, reach, H, T)
    top = length - split * span - T.columns
    blocks = gl.cdiv(min(span, max(length - split * span, 1)), T.columns)
    queries, queries_full = tiles.ring(q, 1, T.rows, DIM), tiles.barriers(1)
    keys, keys_full = tiles.ring(k, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    values, values_full = tiles.ring(v, T.stages, T.columns, DIM), tiles.barriers(T.stages)
    hopper.fence_async_shared()
    PARTS: gl.constexpr = T.columns // k.block_shape[1]
    ready = min(max(settled - top, 0) // k.block_shape[1], PARTS) if H.settled else 0
    _begin(k, (request, top, key_head), keys.index(0), keys_full.index(0), ready)
    _begin(v, (request, top, key_head), values.index(0), values_full.index(0), ready)

    await_inputs(True)
    tiles.fetch(q, (request, first_token, key_head * H.shared, 0), queries.index(0), queries_full.index(0))
    _fetch_parts(k, (request, top, key_head), keys.index(0), keys_full.index(0), ready, PARTS)
    _fetch_parts(v, (request, top, key_head), values.index(0), values_full.index(0), ready, PARTS)
    for stage in gl.static_range(1, STAGES):
        if stage < blocks:
            corner = (request, top - stage * T.columns, key_head)
            _begin(k, corner, keys.index(stage), keys_full.index(stage), PARTS)
            _begin(v, corner, values.index(stage), values_full.index(stage), PARTS)

    MIXED_ROW: gl.constexpr = gl.SliceLayout(1, mixed.type.layout)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, mixed.type.layout, 2)
    peak, total = gl.full([ROWS], NO_PEAK, gl.float32, ROW), gl.full([ROWS], LEAST_TOTAL, gl.float32, ROW)
    mbarrier.wait(queries_full.index(0), 0)
    mbarrier.wait(keys_full.index(0), 0)
    scores = hopper.warpgroup_mma(queries.index(0), keys.index(0).permute((1, 0)), blank, use_acc=False)
    if T.stages == 1:
        # A split is one block, so the weights can be normalised, which are fewer than the sums.
        weights, _, peak, total = _softmax(scores, top, common, limits, peak, total, H, T)
        weights = gl.convert_layout((weights * (1 / total)[:, None]).to(v.dtype), WEIGHTS)
        mbarrier.wait(values_full.index(0), 0)
        mixed = hopper.warpgroup_mma(weights, values.index(0), mixed, use_acc=False)
    else:
        for block in range(blocks):
            slot, following = block % T.stages, (block + 1) % T.stages
            refill = (request, top - (block + T.stages) * T.columns, key_head)
            mbarrier.wait(keys_full.index(following), (block + 1) // T.stages % 2, block + 1 < blocks)
            coming = keys.index(following).permute((1, 0))
            next_scores = hopper.warpgroup_mma(queries.index(0), coming, blank, use_acc=False, is_async=True)
            gl.thread_barrier()
            if block + T.stages < blocks:
                _begin(k, refill, keys.index(slot), keys_full.index(slot), PARTS)
            first_key = top - block * T.columns
            weights, decay, peak, total = _softmax(scores, first_key, common, limits, peak, total, H, T)
            weights = gl.convert_layout(weights.to(v.dtype), WEIGHTS)
            mixed *= gl.convert_layout(decay, MIXED_ROW)[:, None]
            mbarrier.wait(values_full.index(slot), block // T.stages % 2)
            mixed = hopper.warpgroup_mma(weights, values.index(slot), mixed, is_async=True)
            mixed, scores, weights = hopper.warpgroup_mma_wait(0, (mixed, next_scores, weights))
            gl.thread_barrier()
            if block + T.stages < blocks:
                _begin(v, refill, values.index(slot), values_full.index(slot), PARTS)
        mixed *= gl.convert_layout(1 / total, MIXED_ROW)[:, None]

    tiles.store(out, (request, first_token, key_head * H.shared, split, 0), mixed, queries.index(0))
    if log_totals is not None:
        slots = (request * tokens + token) * H.count + key_head * H.shared + row % H.shared
        gl.store(log_totals + slots * gl.num_programs(1) + split, peak + gl.log2(total), token < tokens)
    tma.store_wait(0)
    queries_full._keep_alive()
    keys_full._keep_alive()
    values_full._keep_alive()
