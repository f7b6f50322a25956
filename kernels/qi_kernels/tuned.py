"""The operations on Triton kernels and cuBLAS. Which tactic each call uses is data: see `tuning`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qi_kernels.candidates import FEW_ROWS, candidates
from qi_kernels.device import Gpu
from qi_kernels.frames import Canvas
from qi_kernels.gpu import attention, flow, matmul, patchify
from qi_kernels.gpu.epilogue import PAIR_RUN, Buffers, Counts, Product
from qi_kernels.ops import Activation, Ops, Picked, Span, Stream, Vector, Weight
from qi_kernels.tactics import Site, Tactic


class TunedOps(Ops):
    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: Gpu) -> None:
        super().__init__(device, dtype)
        self.gpu = gpu
        self.tactics: dict[Site, Tactic] = {}
        self.visited: dict[Site, None] = {}
        self.compiled: list[Any] | None = None
        """While this is a list, kernels are compiled into it and not run."""
        self._pass_starts = torch.empty(0)

    def candidates(self, site: Site) -> list[Tactic]:
        return candidates(site, self.gpu, self.dtype.itemsize)

    def pack(
        self, matrix: Tensor, bias: Tensor | None = None, scales: Tensor | None = None, *, paired: int = 0
    ) -> Weight:
        if paired:
            order = torch.arange(len(matrix), device=self.device).view(-1, 2, paired // 2)
            order = order.unflatten(2, (-1, PAIR_RUN.value))
            order = order.transpose(1, 2).flatten()
            matrix = matrix[order]
            bias, scales = (None if vector is None else vector[..., order] for vector in (bias, scales))
        return super().pack(matrix, bias, scales)

    def patchify(self, frames: Tensor, count: int, canvas: Canvas) -> Tensor:
        out = self._empty(count, canvas.patches, canvas.patch_width)
        views = (frames, frames.view(torch.int32), frames.view(torch.float32))
        sizes = (canvas, canvas.patch_width, next_power_of_2(canvas.patch_width))
        self._launch(
            patchify.patchify, (canvas.patches, count), *views, out, *sizes, num_warps=8, launch_pdl=False
        )
        return out

    def norm(self, values: Tensor, scale: Vector) -> Stream:
        width = values.shape[-1]
        buffers = Buffers(self._empty(*values.shape), out_values=self._floats(*values.shape))
        buffers, product = _with_vectors(buffers, scale=scale), Product("residual", width, width)
        counts = Counts(values.numel() // width, values.shape[1], 0, 0)
        return _stream(self._join(values.contiguous(), 1, buffers, counts, product))

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        out = self._empty(*_inputs(x).shape[:2], len(weight.matrix))
        return self._project(activation, x, weight, Buffers(out)).out

    def gated_linear(self, x: Stream, weight: Weight) -> Tensor:
        out = self._empty(*x.scaled.shape[:2], len(weight.matrix) // 2)
        return self._project("gated", x, weight, Buffers(out)).out

    def add_linear(
        self, residual: Tensor | None, x: Tensor, weight: Weight, scale: Vector, gate: Vector | None = None
    ) -> Stream:
        shape = (*x.shape[:2], len(weight.matrix))
        buffers = Buffers(self._empty(*shape), residual=residual, out_values=self._floats(*shape))
        return _stream(self._project("residual", x, weight, _with_vectors(buffers, gate=gate, scale=scale)))

    def rotary_qkv(self, x: Stream, weight: Weight, angles: Tensor, cache: Tensor, span: Span) -> Tensor:
        if span.starts is not self._pass_starts:
            # A torch kernel waits for all before it. This pass may then read earlier ones' keys at any time.
            self._floats(1).fill_(1)
            self._pass_starts = span.starts
        dim = cache.shape[-1]
        out = self._empty(*x.scaled.shape[:2], len(weight.matrix) // dim - 2, dim)
        buffers = Buffers(out, angles=angles, starts=span.starts, cache=cache)
        sizes = {"head_dim": dim, "positions": angles.shape[1], "cache_stride": cache.stride(0)}
        return self._project("rotary", x, weight, buffers, span.offset, **sizes).out

    def attend(self, q: Tensor, k: Tensor, v: Tensor, seen: Span | None = None, lead: int = 0) -> Tensor:
        batch, tokens, count, dim = q.shape
        keys, key_heads = k.shape[1:3]
        shared = count // key_heads
        tactic = self._choose(Site("attention", tokens, dim, keys, batch * key_heads, shared))
        block = max(16, 1 << dim.bit_length() - 1)
        tail = max(16, next_power_of_2(dim - block)) if dim > block else 0
        scale = math.log2(math.e) / math.sqrt(dim)
        starts, offset = seen or (None, keys)
        masked = seen is not None or keys % tactic.columns != 0
        strides, settled = (q.stride(1), k.stride(1)), starts is self._pass_starts
        heads = attention.Heads(count, shared, dim, block, tail, *strides, scale, masked, settled)
        span = tactic.columns * (cdiv(keys, tactic.columns * tactic.splits) if tactic.stages > 1 else 1)
        splits = cdiv(keys, span)

        partials = self._empty(batch, tokens, count, splits, dim)
        log_totals = self._floats(batch, tokens, count, splits) if splits > 1 else None
        grid = (cdiv(tokens * shared, tactic.rows), splits, batch * key_heads)
        rest = (starts, log_totals, tokens, offset, lead, span, heads, replace(tactic, splits=0))
        if tactic.kernel == "portable":
            arguments = (q, k, v, partials, k.stride(0), *rest, self.gpu.dependent_launch)
            self._launch(
                attention.attention, grid, *arguments, num_warps=tactic.warps, num_stages=tactic.stages
            )
        else:
            _hopper().attend(self._launch, grid, tactic, q, k, v, partials, *rest)
        return partials.flatten(2) if log_totals is None else self._join_splits(partials, log_totals, heads)

    def flow_step(
        self, x: Tensor, velocity: Tensor, target: Tensor, pull: Tensor, stride: Tensor
    ) -> tuple[Tensor, Tensor]:
        outs, width = (self._floats(*x.shape), self._empty(*x.shape)), x.shape[-1]
        inputs = (tensor.contiguous() for tensor in (x, velocity, target, pull, stride))
        sizes = (width, next_power_of_2(width), self.gpu.dependent_launch)
        self._launch(flow.flow_step, (pull.numel(),), *inputs, *outs, *sizes, num_warps=1)
        return outs

    def _project(
        self, kind: str, x: Tensor | Stream, weight: Weight, buffers: Buffers, offset: int = 0, **sizes: int
    ) -> Buffers:
        width, depth = weight.matrix.shape
        tokens = _inputs(x).shape[1]
        inputs = _inputs(x).reshape(-1, depth)
        squares = x.squares if isinstance(x, Stream) else None
        parts = 0 if squares is None else len(squares)
        buffers = _with_vectors(buffers, bias=weight.bias)._replace(
            weight_scales=weight.scales, squares=squares
        )
        counts = Counts(len(inputs), tokens, offset, parts)
        product = Product(kind, width, depth, max(16, next_power_of_2(parts)), **sizes)

        tactic = self._choose(Site(kind, counts.rows, width, depth))
        if tactic.kernel == "cublas":
            return self._join(inputs @ weight.matrix.T, 1, buffers, counts, product)
        if tactic.splits == 1:
            return self._matmul(inputs, weight.matrix, buffers, counts, product, tactic)
        partials = Buffers(self._empty(tactic.splits, counts.rows, width))
        self._matmul(inputs, weight.matrix, partials, counts, Product("partial", width, depth), tactic)
        return self._join(partials.out, tactic.splits, buffers, counts, product)

    def _matmul(
        self, x: Tensor, w: Tensor, buffers: Buffers, counts: Counts, product: Product, tactic: Tactic
    ) -> Buffers:
        grid = (
            cdiv(counts.rows, tactic.rows + tactic.tail),
            cdiv(product.width, tactic.columns),
            tactic.splits,
        )
        buffers = self._with_squares(buffers, grid[1], counts)
        if tactic.kernel == "portable":
            arguments = (x, w, buffers, *counts, product, tactic, self.gpu.dependent_launch)
            self._launch(matmul.matmul, grid, *arguments, num_warps=tactic.warps, num_stages=tactic.stages)
        else:
            _hopper().matmul(self._launch, grid, self.gpu.sms, x, w, buffers, counts, product, tactic)
        return buffers

    def _join(
        self, partials: Tensor, splits: int, buffers: Buffers, counts: Counts, product: Product
    ) -> Buffers:
        rows, columns, warps = (1, 256, 2) if counts.rows <= FEW_ROWS else (4, 512, 4)
        grid = (cdiv(counts.rows, rows), cdiv(product.width, columns))
        buffers = self._with_squares(buffers, grid[1], counts)
        sizes = (product, splits, rows, columns, self.gpu.dependent_launch)
        self._launch(matmul.join, grid, partials, buffers, *counts, *sizes, num_warps=warps)
        return buffers

    def _join_splits(self, partials: Tensor, log_totals: Tensor, heads: attention.Heads) -> Tensor:
        batch, tokens, count, splits, dim = partials.shape
        out, rows = self._empty(batch, tokens, count * dim), batch * tokens * count
        block = 1 if rows < 256 else 2 if rows < 1024 else 8
        sizes = (heads, splits, block, self.gpu.dependent_launch)
        self._launch(attention.join_splits, (cdiv(rows, block),), partials, log_totals, out, rows, *sizes)
        return out

    def _with_squares(self, buffers: Buffers, parts: int, counts: Counts) -> Buffers:
        if buffers.out_values is None:
            return buffers
        return buffers._replace(out_squares=self._floats(parts, counts.rows))

    def _choose(self, site: Site) -> Tactic:
        site = site.rounded()
        self.visited[site] = None
        return self.tactics.get(site) or self.candidates(site)[0]

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        options.setdefault("launch_pdl", self.gpu.dependent_launch)
        if self.compiled is None:
            kernel[grid](*arguments, **options)
        else:
            self.compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=torch.float32)


def _hopper() -> Any:
    """Imported late, because older Tritons lack parts of Gluon."""
    from qi_kernels.gpu.hopper import launch

    return launch


def _inputs(x: Tensor | Stream) -> Tensor:
    return x.scaled if isinstance(x, Stream) else x


def _with_vectors(buffers: Buffers, **vectors: Vector | None) -> Buffers:
    picked = {name: vector for name, vector in vectors.items() if isinstance(vector, Picked)}
    tables = {name: vector.table for name, vector in picked.items()}
    picks = next((vector.rows for vector in picked.values()), buffers.picks)
    plain: dict[str, Any] = {**vectors, **tables}
    buffers = buffers._replace(**plain, picks=picks)
    for vector in (buffers.bias, buffers.gate, buffers.scale):
        assert vector is None or (vector.is_contiguous() and vector.ndim == (1 if picks is None else 2))
    return buffers


def _stream(buffers: Buffers) -> Stream:
    assert buffers.out_values is not None
    return Stream(buffers.out_values, buffers.out, buffers.out_squares)
