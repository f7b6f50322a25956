"""The tactics worth timing at a site. The first is the best guess, and serves until they are timed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from heapq import nsmallest
from itertools import product

import triton
from triton import cdiv, next_power_of_2

from qi_kernels.device import Gpu
from qi_kernels.tactics import ATTENTIONS, ELEMENTWISE, Site, Tactic

CUBLAS = Tactic("cublas")
FEW_ROWS, MANY_ROWS = 64, 2048
LARGE_GPU_SMS = 64
DEEP = 3072
CROWDED_KEYS, CROWDED_TILES = 2**14, 512
"""From here on attention is bound by its work, and not by how soon it starts."""
SMALL_PRODUCT = 2**20
"""A matrix with fewer elements is not worth a search."""
GLUON_RELEASE = "3.6."
"""Gluon changes with each release of Triton. The Hopper kernels are written for this one."""


@cache
def candidates(site: Site, gpu: Gpu) -> list[Tactic]:
    if site.kind == "rows":
        return _whole_rows(site, gpu)
    if site.kind == "delta":
        return _delta(site, gpu)
    if site.input_bytes == 4 and site.kind in ATTENTIONS:
        return [Tactic("portable", 16, 16, splits=4, stages=2)]
    if site.weight_bytes == 4:
        return [CUBLAS]
    hopper = gpu.capability == 90 and not gpu.portable and triton.__version__.startswith(GLUON_RELEASE)
    if site.kind in ATTENTIONS:
        # A tile of 64 rows must hold whole tokens.
        fits = site.kind == "attention" and site.width >= 64 and site.width % 8 == 0 and 64 % site.shared == 0
        found = _attention(site, gpu, hopper and fits)
        return [tactic for tactic in found if _attention_bytes(site, tactic) <= gpu.shared_bytes]
    # The copy engine needs rows of whole 16 bytes, and its pipeline a few steps.
    hopper &= site.depth % 8 == 0 and site.width % 16 == 0 and site.depth >= 512
    # On few SMs, widening the weights is the limit, and the portable kernel does that sooner.
    hopper &= gpu.sms >= LARGE_GPU_SMS or site.rows > FEW_ROWS or site.weight_bytes == site.input_bytes
    if hopper:
        found = (_hopper_few_rows if site.rows <= FEW_ROWS else _hopper_many_rows)(site, gpu)
    else:
        found = [t for t in _portable(site, gpu) if t.stages * _step_bytes(site, t) <= gpu.shared_bytes]
    found = [tactic for tactic in found if tactic != CUBLAS or site.weight_bytes == 2]
    return [*dict.fromkeys(found)][: 1 if site.width * site.depth < SMALL_PRODUCT else None]


def _whole_rows(site: Site, gpu: Gpu) -> list[Tactic]:
    """With SMs to spare, many warps share a row. Otherwise many rows share an SM."""
    each = [16, 32, 8] if gpu.sms >= LARGE_GPU_SMS else [64, 32]
    if site.rows <= 2 * gpu.sms:
        each = [4, 8, 16]
    counts = (min(max(site.width // (32 * elements), 1), 16) for elements in each)
    return [Tactic("portable", warps=warps) for warps in dict.fromkeys(counts)]


def _delta(site: Site, gpu: Gpu) -> list[Tactic]:
    """`rows` is the chunk, and `columns` counts those of a head's matrix."""
    if site.rows <= 16 or site.input_bytes == 4:
        return [Tactic("portable", 16, 32, stages=1)]
    tiles = [(32, 64, 3), (32, 64, 6), (64, 64, 3)] if gpu.shared_bytes > 2**17 else [(32, 64, 3)]
    return [Tactic("portable", chunk, columns, stages=stages) for chunk, columns, stages in tiles]


def _attention(site: Site, gpu: Gpu, hopper: bool) -> list[Tactic]:
    def portable(rows: int, keys: int, stages: int, warps: int = 4, splits: int = 1) -> Tactic:
        return Tactic("portable", rows, keys, splits=splits, warps=warps, stages=stages)

    def streaming(keys: int, stages: int, part: int = 0, rows: int = 64, splits: int = 1) -> Tactic:
        return Tactic("streaming", rows, keys, part, splits, rows // 16, stages)

    tiles = cdiv(site.rows * site.shared, 64) * site.key_heads
    if site.rows <= FEW_ROWS and site.shared > 1 and tiles * site.depth > CROWDED_KEYS:
        splits = max(1, min(gpu.sms // tiles, site.depth // 128))
        found = [streaming(64, 2, splits=splits), streaming(64, 3, splits=splits), streaming(128, 1)]
        return found if hopper else [portable(64, 32, 2, splits=splits), portable(16, 32, 2)]
    if hopper and site.rows > 128 and tiles >= CROWDED_TILES:
        if site.width > 128:
            return [streaming(64, 2), streaming(64, 2, rows=128)]
        return [portable(128, 64, 3, warps=8), streaming(64, 2), streaming(128, 2)]
    if site.rows <= FEW_ROWS and site.shared > 1:
        if not hopper:
            rows = 16 if site.rows <= 16 else 64
            return [portable(rows, 64, 1), portable(16, 32, 1), portable(rows, 32, 2, splits=4)]
        part = next_power_of_2(site.rows)
        found = [streaming(64, 1, part), streaming(128, 1, part)]
        return found if site.rows <= 16 and gpu.sms >= LARGE_GPU_SMS else found[::-1]
    if site.width <= 128:
        is_short = site.depth <= 256
        if site.rows <= FEW_ROWS:
            found = [portable(16, 64, 3), portable(32, 64, 3), portable(32, 32, 2)]
            return [portable(16, max(64, next_power_of_2(site.depth)), 1, warps=8)] * is_short + found
        if site.rows <= 128:
            return [streaming(128, 2)] * hopper + [
                portable(32, 64, 3),
                portable(64, 64, 3),
                portable(32, 32, 2),
            ]
        found = [portable(128, 64, 4, warps=8), portable(128, 64, 3), portable(64, 64, 2)]
        return [streaming(256, 1)] * (hopper and is_short) + found
    if hopper:
        return [streaming(64, 2), streaming(32, 2), streaming(64, 2, splits=2)]
    return [portable(64, 32, 2), portable(64, 32, 4), portable(128, 64, 2, warps=8), portable(32, 16, 2)]


def _attention_bytes(site: Site, tactic: Tactic) -> int:
    return (tactic.rows + 2 * tactic.stages * tactic.columns) * next_power_of_2(site.width) * 2


def _portable(site: Site, gpu: Gpu) -> list[Tactic]:
    if site.rows > FEW_ROWS:
        tiles = [(64, 128, 4, 4), (128, 128, 4, 3), (128, 128, 8, 3), (64, 128, 4, 3)]
        if site.input_bytes == 1:
            tiles = [(64, 128, 4, 3), (128, 128, 4, 3), (64, 128, 4, 4), (128, 128, 8, 3)]
        depth, short = 64 * max(1, 2 // site.input_bytes), 16 * (site.rows % 64 == 16)
        return [CUBLAS, *(Tactic("portable", r, c, depth, 1, w, s, short=short) for r, c, w, s in tiles)]
    if site.depth < 512:
        return [Tactic("portable", 16, 32, 32)]
    if site.width < 64:
        return [Tactic("portable", 16, 16, 256, stages=4)]
    tiles = [(64, 64, 1, 5), (64, 256, 1, 4), (32, 256, 1, 3), (64, 128, 2, 4)]
    if site.weight_bytes == 1:
        # Wide tiles, because each reads all the inputs, which weigh as much as 32 columns.
        splits = min(cdiv(4 * gpu.sms, cdiv(site.width, 128)), site.depth // 256, max(4, gpu.sms // 16))
        tiles = [(128, 128, splits, 3), (128, 256, splits, 2), (64, 128, 1, 4), (32, 256, 1, 3)]
    rows = next_power_of_2(site.rows)
    return [*(Tactic("portable", rows, c, d, splits, stages=s) for c, d, splits, s in tiles), CUBLAS]


def _hopper_few_rows(site: Site, gpu: Gpu) -> list[Tactic]:
    rows = next_power_of_2(site.rows)
    pipelines = [(64, 4), (128, 3), (256, 1)] if rows == 16 else [(64, 2), (128, 1)]
    streaming = [
        _streaming(site, gpu, rows, 0, 64, depth=depth, blocks=blocks) for depth, blocks in pipelines
    ]
    tiles = cdiv(site.width, 64)
    if gpu.sms < LARGE_GPU_SMS or site.input_bytes == 1:
        return streaming[::-1] if tiles <= gpu.sms else streaming
    if tiles > gpu.sms:
        # Several blocks must share an SM, so each holds only a slice of the depth.
        sliced = Tactic("resident", rows, 64, 128, cdiv(site.depth, 384), flight=3)
        is_sliced = site.weight_bytes == 1 and site.kind == "partial"
        return [sliced] * is_sliced + streaming[::-1]
    if site.kind == "residual" and rows == 16 and site.depth % 512 == 0 and site.depth <= 4096:
        flights = (1, 2) if site.depth <= 2048 else (2, 3)
        return [Tactic("registers", 16, 8, 512, warps=8, flight=2 * f // site.weight_bytes) for f in flights]

    is_joined = site.kind == "partial" or (site.kind == "residual" and site.depth > 1024)
    splits = cdiv(site.depth, 512 if is_joined and tiles * cdiv(site.depth, 512) <= gpu.sms else 1024)
    is_spare = 2 * tiles * splits <= gpu.sms and not is_joined
    if is_spare and (site.weight_bytes == 2 or rows == 64):
        rows = max(16, rows // 2)  # Each SM then reads half the inputs.
    depth = 128 if rows == 64 or (rows == 32 and site.weight_bytes == 1) else 256
    base = Tactic("resident", rows, 64, depth, splits, stages=5 if rows == 64 else 8, flight=4)
    if site.kind == "gated" and rows == 16:
        base = replace(base, flight=2 if site.weight_bytes == 2 else 6)
    elif site.kind == "rotary" and site.rows > 16:
        base = replace(base, flight=6, early=False)
    paces = (replace(base, flight=flight) for flight in (3, 4, 6))
    return [base, *paces, replace(base, early=not base.early), streaming[-1]]


def _hopper_many_rows(site: Site, gpu: Gpu) -> list[Tactic]:
    cost = partial(_clocks, site, gpu)
    whole = nsmallest(4, _tilings(site, gpu, [1]), cost)
    is_deep = site.depth >= (DEEP if site.rows >= 512 else 2048)
    splits = [2, 3, 4, 5] if is_deep and site.rows <= MANY_ROWS else []
    split = nsmallest(2, _tilings(site, gpu, splits), cost)
    return [*sorted(whole + split, key=cost), CUBLAS]


def _tilings(site: Site, gpu: Gpu, split_counts: list[int]) -> Iterator[Tactic]:
    tiles = [(256, 0, 128), (256, 16, 128), (128, 0, 256), (128, 0, 128), (128, 16, 128), (128, 64, 128)]
    tiles += [(64, 0, 256), (64, 0, 128), (64, 32, 128), (128, 0, 64), (128, 32, 128)]
    for (rows, tail, columns), splits in product(tiles, split_counts):
        if tail and cdiv(site.rows, rows + tail) == cdiv(site.rows, rows):
            continue
        depth = (256 if rows + tail + columns <= 192 else 128) // site.input_bytes
        yield _streaming(site, gpu, rows, tail, columns, depth, splits, warps=min(8, columns // 16))


def _streaming(
    site: Site, gpu: Gpu, rows: int, tail: int, columns: int, depth: int,
    splits: int = 1, warps: int = 4, blocks: int = 1,
) -> Tactic:  # fmt: skip
    """With as many stages as fit beside the epilogue's scratch space."""
    depth = max(depth, 128 // site.weight_bytes)  # A whole line of shared memory.
    elementwise = site.kind in ELEMENTWISE or splits > 1
    threads = 32 * warps
    sums = 32 if elementwise or (rows + tail) * columns <= 32 * threads else 16
    chunk = min(rows, sums * threads // columns)
    scratch = chunk * columns * (2 if elementwise else 4) + 2048
    tactic = Tactic("streaming", rows, columns, depth, splits, warps, tail=tail, chunk=chunk, blocks=blocks)
    stages = (gpu.shared_bytes // blocks - scratch) // _step_bytes(site, tactic)
    return replace(tactic, stages=min(8, stages, cdiv(site.depth, depth * splits)))


def _step_bytes(site: Site, tactic: Tactic) -> int:
    return (
        (tactic.rows + tactic.tail) * site.input_bytes + tactic.columns * site.weight_bytes
    ) * tactic.depth


def _clocks(site: Site, gpu: Gpu, tactic: Tactic) -> float:
    """A rough cost of a streaming product, to order the tilings."""
    height = tactic.rows + tactic.tail
    tiles = cdiv(site.rows, height) * cdiv(site.width, tactic.columns) * tactic.splits
    # A narrow instruction is bound by reading the weights from shared memory.
    block, tail = (max(n / 2, 16 + n / 4) for n in (tactic.rows, tactic.tail))
    with_tail = cdiv(site.rows - tactic.rows, height) / cdiv(site.rows, height) if tactic.tail else 0
    multiply = (block + with_tail * tail) * tactic.columns * site.input_bytes / 2048
    load = _step_bytes(site, tactic) / tactic.depth / min(80, 5000 / min(tiles, gpu.sms))
    tile = site.depth / tactic.splits * max(multiply, load) + 300 + height * tactic.columns / 10
    join = 4000 + site.rows * site.width * tactic.splits / (10 * gpu.sms)
    join *= tactic.splits > 1 or site.kind == "partial"
    memory = site.width * site.depth * site.weight_bytes / 1700
    return math.hypot(cdiv(tiles, gpu.sms) * tile, memory) + join
