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
    early: bool = True
    warm: bool = True


@cache
def candidates(site: Site, gpu: Gpu, itemsize: int) -> list[Tactic]:
    T = Tactic
    if site.kind == "attention":
        rows = site.rows * site.shared
        if itemsize == 4:
            return [T("attention", 16, 16, stages=2, splits=4)]
        if site.rows <= 64:
            return [T("attention", r, c, stages=s, splits=n, warps=w, early=e) for e in (True, False) for r, c, s, n, w in
                    [(16, 64, 1, 1, 4), (16, 32, 1, 1, 4), (16, 128, 1, 1, 4), (16, 128, 1, 1, 8), (32, 64, 1, 1, 4), (64, 64, 1, 1, 4), (32, 128, 1, 1, 8), (64, 64, 2, 8, 4), (16, 64, 3, 4, 4),(16, 64, 3, 1, 4)]]
        if site.width <= 128:
            return [T("attention", r, c, stages=s, warps=w) for r, c, s, w in
                    [(64, 128, 2, 4), (64, 64, 3, 4), (64, 256, 1, 4), (128, 128, 2, 8), (128, 256, 1, 8), (64, 64, 2, 4), (32, 64, 3, 4), (128, 64, 3, 8)]]
        return [T("attention", r, c, stages=s, splits=n, warps=w) for r, c, s, n, w in
                [(64, 64, 2, 1, 4), (64, 64, 3, 1, 4), (64, 32, 4, 1, 4), (64, 64, 2, 2, 4), (64, 32, 3, 2, 4), (128, 64, 2, 2, 8), (128, 64, 2, 3, 8), (128, 64, 2, 4, 8), (128, 64, 2, 1, 8), (32, 64, 2, 1, 4), (64, 64, 2, 1, 8)]]
    if itemsize == 4:
        return [T("cublas")]
    found = []
    hopper = gpu.capability == 90 and not gpu.portable and site.depth % 8 == 0
    if site.rows <= 64:
        rows = 16 if site.rows <= 16 else 32 if site.rows <= 32 else 64
        splittable = site.depth >= 1024 and site.width > 32
        if hopper and site.depth >= 256:
            shares = [512, 256, 1024] if site.depth == 4096 else [256, 512, 1024] if site.depth == 2048 else [1024, 512, 256]
            for share, r in product(shares, dict.fromkeys([rows, 32 if rows == 64 else rows, 16])):
                for depth, stages in ((256, 4), (256, 2), (128, 4), (128, 3)):
                    if (share * 64 + r * min(share, depth * stages)) * 2 < gpu.shared_bytes - 8192 and (depth * stages < share or (depth, stages) == (256, 4)):
                        found += [T("resident", r, 64, depth, cdiv(site.depth, share), stages=stages)]
            from dataclasses import replace
            found += [replace(t, **c) for t in found[:1] for c in ({"early": False}, {"warm": False})]
        for r, c, d, n, s in [(rows, 64, 128, 1, 4), (rows, 32, 128, 1, 6), (16, 16, 256, 1, 5), (16, 32, 256, 1, 5), (rows, 64, 128, 4, 4), (rows, 64, 128, 8, 4), (rows, 32, 128, 4, 4)]:
            if n == 1 or splittable:
                found += [T("portable", r, c, min(d, max(16, 1 << (site.depth - 1).bit_length())), n, stages=s)]
        return [*dict.fromkeys(found), T("cublas")]
    found = [T("cublas")]
    if hopper:
        for (rows, tails, columns, warps, blocks), splits in product(
            [(256, (0, 16), 128, 8, 1), (128, (0, 16, 32, 64), 128, 8, 1), (128, (0, 16), 256, 8, 1), (64, (0, 16, 32), 128, 8, 1), (64, (0, 16, 32), 256, 8, 1),
             (64, (0, 16, 32), 64, 4, 1), (128, (0, 16), 64, 4, 1), (128, (0,), 128, 4, 2), (64, (0, 16), 128, 4, 2), (64, (0,), 64, 4, 2), (128, (0, 16), 64, 4, 2)], (1, 2, 3, 4)):
            for tail in tails:
                tiles = cdiv(site.rows, rows + tail) * cdiv(site.width, columns) * splits
                slots = gpu.sms * blocks
                use = site.rows * site.width * splits / ((rows + tail) * columns * cdiv(tiles, slots) * slots)
                big = (rows + tail) * columns / warps > 2400
                kind = site.kind if splits == 1 else "partial"
                if (splits > 1 and (site.depth < 2048 or tiles > slots)) or use < 0.5 or (big and kind in ("residual", "rotary")):
                    continue
                for depth in (64, 128):
                    scratch = {"rotary": 32768, "residual": 16384, "partial": 16384}.get(kind, 8192) + 2048
                    stages = min(8, (gpu.shared_bytes // blocks - scratch) // ((rows + tail + columns) * depth * 2), cdiv(site.depth, depth * splits))
                    if stages >= 3 + (depth == 128):
                        found.append(T("streaming", rows, columns, depth, splits, warps, stages, tail, blocks))
    found += [T("portable", 128, 128, 64, warps=8), T("portable", 64, 128, 64, stages=4), T("portable", 128, 256, 64, warps=8)]
    return found
