"""The ways in which an operation can run, and which of them are worth trying on a GPU."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from triton import cdiv

from qi_kernels.device import Gpu


class Site(NamedTuple):
    """An operation at one shape. For attention, `width` is a head's and `depth` counts keys."""

    kind: str
    rows: int
    width: int
    depth: int
    key_heads: int = 1
    shared: int = 1

    def rounded(self) -> "Site":
        """Shapes this close share a tactic."""
        return self._replace(rows=cdiv(self.rows, 16) * 16)


@dataclass(frozen=True)
class Tactic:
    kernel: str
    rows: int = 0
    columns: int = 0
    depth: int = 0
    splits: int = 1
    warps: int = 4
    stages: int = 3
    tail: int = 0
    blocks: int = 1
    release: str = "start"
    flight: int = 16
    join: int = 0
    tiled: bool = False
    chunk: int = 0


def _streaming_cost(site, t, gpu):
    tiles = cdiv(site.rows, t.rows + t.tail) * cdiv(site.width, t.columns) * t.splits
    mma = sum(max(n / 2, 16 + n / 4) for n in (t.rows, t.tail) if n) * t.columns / 64 / 16
    load = (t.rows + t.tail + t.columns) * 2 / min(60, 5000 / min(tiles, gpu.sms))
    tile = (
        cdiv(site.depth, t.depth * t.splits) * t.depth * max(mma, load)
        + 1000
        + (t.rows + t.tail) * t.columns / 12
    )
    join = 3000 + site.rows * site.width * t.splits * 4 / (25 * gpu.sms) if t.splits > 1 else 0
    return cdiv(tiles, gpu.sms) * tile + join


@cache
def candidates(site: Site, gpu: Gpu, itemsize: int) -> list[Tactic]:
    T = Tactic
    both = (False, True)
    hopper = gpu.capability == 90 and not gpu.portable and site.depth % 8 == 0
    if site.kind == "attention":
        if itemsize == 4:
            return [T("portable", 16, 16, stages=2, splits=4)]
        hopper = gpu.capability == 90 and not gpu.portable and site.width >= 64
        if site.rows <= 64:
            found = [
                T("portable", r, c, stages=1)
                for r, c in [(16, 64), (16, 32), (32, 64), (64, 64)]
                for e in both
            ]
            fast = [
                T("hopper", 64, c, stages=s, splits=n)
                for c, s, n in [(64, 1, 1), (32, 1, 1), (128, 1, 1), (64, 2, 8), (64, 2, 4)]
                for e in both
            ]
            if gpu.sms < 64:
                found += [
                    T("portable", r, c, stages=2, splits=n)
                    for r, c, n in [
                        (16, 64, 3),
                        (16, 32, 3),
                        (16, 32, 6),
                        (32, 64, 5),
                        (64, 64, 8),
                        (64, 32, 8),
                    ]
                ]
                fast += [
                    T("hopper", 128, 64, stages=1, warps=8),
                    T("hopper", 64, 64, stages=2),
                    T("hopper", 64, 32, stages=3, splits=8),
                ]
            return (found + fast * hopper) if site.rows <= 16 else (fast * hopper + found)
        if site.width <= 128:
            return [
                T("hopper", r, c, stages=s, warps=r // 16)
                for r, c, s in [(64, 64, 2), (64, 128, 2), (64, 64, 4), (128, 128, 2), (128, 64, 4)]
            ] * hopper + [
                T("portable", 64, 64, stages=2),
                T("portable", 128, 64, stages=2, warps=8),
                T("portable", 128, 64, stages=3),
            ]
        return [
            T("hopper", r, c, stages=s, splits=n, warps=r // 16)
            for r, c, s, n in [
                (64, 64, 2, 1),
                (64, 64, 3, 1),
                (64, 32, 4, 1),
                (64, 64, 2, 2),
                (128, 64, 2, 1),
                (128, 64, 2, 2),
            ]
        ] * hopper + [
            T("portable", 64, 32, stages=4),
            T("portable", 64, 32, stages=2),
            T("portable", 128, 64, stages=2, warps=8),
            T("portable", 128, 32, stages=3, warps=8),
        ]
    if itemsize == 4:
        return [T("cublas")]
    found = []
    if site.rows <= 64:
        rows = 16 if site.rows <= 16 else 32 if site.rows <= 32 else 64
        if site.depth < 1024:
            return [T("portable", 16, 32, 32)]
        if site.width < 64 and not hopper:
            return [T("portable", 16, 16, 256, stages=4), T("portable", 16, 32, 128, splits=4)]
        if site.width >= 64 and (gpu.sms < 64 or not hopper):
            splits = (1, 2) if site.kind == "residual" else (1,)
            if hopper:
                found += [
                    T("streaming", rows, c, d, n, w, s, blocks=b)
                    for c, d, w, s, b in [
                        (64, 128, 4, 4, 2),
                        (64, 256, 4, 4, 1),
                        (64, 128, 4, 8, 1),
                        (128, 128, 8, 4, 1),
                        (64, 128, 4, 3, 3),
                        (64, 64, 4, 4, 4),
                    ]
                    for n in splits
                ]
                found += [
                    T("resident", rows, 64, 256, site.depth // k, stages=s) for k, s in [(1024, 4), (512, 2)]
                ]
                found += [T("registers", 16, 16, warps=16, stages=2)] * (site.kind == "residual")
            found += [
                T("portable", rows, c, d, n, stages=s)
                for c, d, s in [
                    (64, 128, 4),
                    (64, 256, 4),
                    (32, 128, 4),
                    (32, 256, 3),
                    (16, 256, 3),
                    (64, 64, 5),
                    (128, 64, 4),
                ]
                for n in splits
            ]
            return [*found, T("cublas")]
        if site.width < 64:
            return [T("resident", 16, 64, 256, stages=4)]
        if site.kind == "residual" and rows == 16:
            found += [
                T("registers", 16, c, warps=w, stages=s)
                for c, w in [(8, 8), (8, 16), (16, 8), (16, 16), (8, 4)]
                for s in (2, 1)
                for e in (True, False)
                if c * site.depth / w <= 4096
            ]
        if site.kind == "residual":
            shapes = [
                (rows, 512 if site.depth == 4096 else 256, 256, 4),
                (rows, 256, 256, 4),
                (rows, 512, 256, 4),
                (max(16, rows // 2), 512, 256, 4),
                (16, 1024, 256, 4),
            ]
        elif rows == 16:
            shapes = [(16, 1024, 256, 4), (16, 512, 256, 4)]
        elif site.kind == "rotary":
            shapes = [(32, 1024, 256, 4), (16, 1024, 256, 4), (64, 512, 256, 4), (64, 256, 256, 4)]
        else:
            shapes = [(64, 1024, 128, 5), (64, 1024, 256, 2), (64, 1024, 128, 3), (32, 1024, 256, 4)]
        found += [
            T("resident", r, 64, d, site.depth // k, stages=s)
            for r, k, d, s in shapes
            for w in both
            for e in (site.kind != "rotary", site.kind == "rotary")
        ]
        if rows == 64 and site.kind == "gated":
            found += [T("streaming", 64, 64, 64, stages=s, blocks=b) for s, b in ((6, 2), (13, 1))]
        return [*dict.fromkeys(found)]
    if hopper:
        for (rows, tails, columns, warps, blocks), splits in product(
            [
                (256, (0, 16), 128, 8, 1),
                (128, (0, 16, 32, 64), 128, 8, 1),
                (128, (0, 16), 256, 8, 1),
                (64, (0, 16, 32), 128, 8, 1),
                (64, (0, 16, 32), 256, 8, 1),
                (64, (0, 16, 32), 64, 4, 1),
                (128, (0, 16), 64, 4, 1),
                (128, (0,), 128, 4, 2),
                (64, (0, 16), 128, 4, 2),
                (64, (0, 16, 32), 64, 4, 2),
                (128, (0, 16), 64, 4, 2),
            ],
            (1, 2, 3, 4),
        ):
            for tail in tails:
                big = (rows + tail) * columns / warps > 2400
                kind = site.kind if splits == 1 else "partial"
                if (splits > 1 and site.depth < 2048) or (big and kind in ("residual", "rotary")):
                    continue
                for depth in (64, 128):
                    scratch = {"rotary": 32768, "residual": 16384, "partial": 16384}.get(kind, 8192) + 3072
                    stages = min(
                        8,
                        (gpu.shared_bytes // blocks - scratch) // ((rows + tail + columns) * depth * 2),
                        cdiv(site.depth, depth * splits),
                    )
                    if stages >= 3 + (depth == 128):
                        found.append(
                            T("streaming", rows, columns, depth, splits, warps, stages, tail, blocks)
                        )
        found.sort(key=lambda t: _streaming_cost(site, t, gpu))
        main = site.width > 512 and site.depth > 600 and (site.kind, site.width) != ("none", 2048)
        return found[: 11 if main else 1] + [T("cublas")] * main
    return [
        T("cublas"),
        T("portable", 128, 128, 64, warps=8),
        T("portable", 64, 128, 64, stages=4),
        T("portable", 128, 256, 64, warps=8),
        T("portable", 128, 128, 32, stages=4),
        T("portable", 64, 256, 64, warps=4),
        T("portable", 64, 256, 64, warps=8),
        T("portable", 128, 128, 64, warps=4),
        T("portable", 64, 128, 64, warps=4),
    ]
