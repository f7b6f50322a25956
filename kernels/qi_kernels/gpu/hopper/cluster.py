"""Blocks of a cluster join their splits through each other's shared memory, which saves a kernel.

A packet is a piece of an accumulator that takes 4 registers in each of 128 threads, or a value for each of
its 64 rows, which takes 2. It reaches the same threads of the receiver. Places in an inbox count registers.

A cluster's blocks start together or not at all, so their waits are safe on any GPU and beside any process.
Gluon has none of this, so it is PTX.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

PLACE_BYTES = 128 * 4
HEADER_BYTES = 1024
"""It holds the barrier, and keeps the memory that follows aligned for the copy engine."""


@gluon.constexpr_function
def _opening(places):
    return f"""{{
        .shared .align 1024 .b8 inbox[{HEADER_BYTES + places * PLACE_BYTES}];
        .reg .pred first;
        mov.u32 $0, %tid.x;
        setp.eq.u32 first, $0, 0;
        mov.u32 $0, inbox;
        @first mbarrier.init.shared::cta.b64 [$0], 1;
        @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {places * PLACE_BYTES};
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed.aligned;
        barrier.cluster.wait.aligned;
    }}"""


@gluon.constexpr_function
def _transfer(size, elements, rank):
    """The operands: `size` results, the packet, and then the inbox and the place for each element."""
    results, packet = (", ".join(f"${start + at}" for at in range(size)) for start in (0, size))
    action = f"ld.shared.v{size}.b32 {{{results}}}, [at];"
    if rank is not None:
        action = f"""mapa.shared::cluster.u32 at, at, {rank};
        mapa.shared::cluster.u32 inbox, inbox, {rank};
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{size}.b32 [at], {{{packet}}}, [inbox];"""
    return f"""{{
        .reg .b32 at, inbox;
        mov.u32 inbox, ${2 * size};
        mov.u32 at, %tid.x;
        mad.lo.u32 at, at, {4 * size}, inbox;
        mad.lo.u32 at, ${2 * size + elements}, {PLACE_BYTES}, at;
        add.u32 at, at, {HEADER_BYTES};
        {action}
    }}"""


@gluon.constexpr_function
def _operands(size, elements):
    return ",".join(["=r"] * size + ["r"] * (size + 2 * elements))


@gluon.jit
def _access(packet, inbox, place, RANK: gl.constexpr):
    SIZE: gl.constexpr = 2 * len(packet.shape)
    ELEMENTS: gl.constexpr = SIZE * 32 // packet.dtype.primitive_bitwidth
    gl.static_assert(gl.num_warps() == 4 and packet.numel == (128 * ELEMENTS if SIZE == 4 else 64))
    CODE: gl.constexpr = _transfer(SIZE, ELEMENTS, RANK)
    operands = (packet, inbox, place)
    return gl.inline_asm_elementwise(CODE, _operands(SIZE, ELEMENTS), operands, packet.dtype, False, ELEMENTS)


@gluon.jit
def open_inbox(PLACES: gl.constexpr):
    return gl.inline_asm_elementwise(_opening(PLACES), "=r", [], gl.int32, False, 1)


@gluon.jit
def send(packet, inbox, place, RANK: gl.constexpr):
    _access(packet, inbox, place, RANK)


@gluon.jit
def await_all(inbox):
    """Until every place is written. A block that is sent anything must get here before it ends."""
    spin: gl.constexpr = """{
        .reg .pred full;
        again: mbarrier.try_wait.parity.shared::cta.b64 full, [$1], 0;
        @!full bra again;
    } // $0"""
    gl.inline_asm_elementwise(spin, "=r,r", [inbox], gl.int32, False, 1)


@gluon.jit
def read(like, inbox, place):
    return _access(like, inbox, place, None)
