"""The operations on Triton kernels and cuBLAS. Which tactic each call uses is data: see `tuning`."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qi_kernels.attending import attend
from qi_kernels.delta import DeltaRule, Memory
from qi_kernels.dispatch import Dispatch
from qi_kernels.eight_bit import Coded
from qi_kernels.frames import Canvas
from qi_kernels.gpu import flow, patchify, pixels
from qi_kernels.gpu.attention import Reach, Sight
from qi_kernels.gpu.epilogue import PAIR_RUN, Buffers, Counts, Product
from qi_kernels.ops import NORM_EPSILON, Activation, Span, Stream, Vector, Weight, convolution
from qi_kernels.products import join, project, with_codes, with_vectors
from qi_kernels.remembering import gated_delta

MAX_GRID_DEPTH = 2**16 - 1


class TunedOps(Dispatch):
    _pass_starts = torch.empty(0)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, paired: int = 0) -> Weight:
        if paired:
            order = torch.arange(len(matrix), device=self.device).view(-1, 2, paired // 2)
            order = order.unflatten(2, (-1, PAIR_RUN.value)).transpose(1, 2).flatten()
            matrix, bias = matrix[order], None if bias is None else bias[..., order]
        return super().pack(matrix, bias)

    def patchify(self, frames: Tensor, count: int, canvas: Canvas, first: int = 0) -> Tensor:
        out = self.empty(len(frames) * count, canvas.patches, canvas.patch_width)
        views = (frames, frames.view(torch.int32), frames.view(torch.float32))
        sizes = (canvas, canvas.patch_width, next_power_of_2(canvas.patch_width))
        grid = (canvas.patches, count, len(frames))
        self.launch(
            patchify.patchify,
            grid,
            *views,
            frames.stride(0),
            first,
            out,
            *sizes,
            num_warps=8,
            launch_pdl=False,
        )
        return out

    def norm(self, values: Tensor, scale: Vector, epsilon: float = NORM_EPSILON) -> Stream:
        width = values.shape[-1]
        buffers = with_vectors(
            Buffers(self.empty(*values.shape), out_values=self.floats(*values.shape)), scale=scale
        )
        rows = values.contiguous().view(1, -1, width)
        counts, product = Counts(rows.shape[1], values.shape[1], 0, 0), Product("residual", width, width)
        return _stream(join(self, rows, buffers, counts, product), epsilon)

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        out = self.empty(*_tokens(x), len(weight.matrix))
        return project(self, "plain", x, weight, Buffers(out), activation=activation).out

    def gated_linear(self, x: Stream, weight: Weight, activation: Activation = "gelu") -> Tensor:
        out = self.empty(*_tokens(x), len(weight.matrix) // 2)
        return project(self, "gated", x, weight, Buffers(out), activation=activation).out

    def add_linear(
        self, residual: Tensor | None, x: Tensor | Stream, weight: Weight, scale: Vector,
        gate: Vector | None = None, epsilon: float = NORM_EPSILON,
    ) -> Stream:  # fmt: skip
        # The next product will want 8 bits too, and only a kernel that has a whole row can scale it.
        kind = "normed" if weight.codes_inputs else "residual"
        return self._add(kind, residual, x, weight, scale, gate, epsilon)

    def add_linear_centered(
        self, residual: Tensor | None, x: Tensor, weight: Weight, scale: Vector,
        gate: Vector | None = None, epsilon: float = NORM_EPSILON,
    ) -> Stream:  # fmt: skip
        return self._add("centered", residual, x, weight, scale, gate, epsilon)

    def rotary_qkv(
        self,
        x: Stream,
        weight: Weight,
        angles: Tensor,
        cache: Tensor,
        span: Span,
        scales: Tensor | None = None,
        epsilon: float = NORM_EPSILON,
    ) -> Tensor:
        cached, dim = cache.shape[2:]
        if cached and span.starts is not self._pass_starts:
            # A torch kernel waits for all before it. This pass may then read earlier ones' keys at any time.
            self.floats(1).fill_(1)
            self._pass_starts = span.starts
        out = self.empty(*_tokens(x), len(weight.matrix) // dim - cached, dim)
        buffers = Buffers(out, angles=angles, starts=span.starts, cache=cache, head_scales=scales)
        traits = _cache_traits(cache) | {"positions": angles.shape[1], "out_epsilon": epsilon}
        return project(self, "rotary", x, weight, buffers, span.offset, **traits).out

    def normed_qkv(
        self, x: Tensor | Stream, weight: Weight, scales: Tensor, angles: Tensor | None, cache: Tensor
    ) -> Tensor:
        heads, dim = cache.shape[-2:]
        out = self.empty(*_tokens(x), (len(scales) - 1) * heads, dim)
        buffers = Buffers(out, angles=angles, cache=cache, head_scales=scales)
        return project(self, "heads", x, weight, buffers, **_cache_traits(cache)).out

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Span | None = None,
        lead: int = 0,
        causal: Span | None = None,
    ) -> Tensor:
        if len(q) > (most := MAX_GRID_DEPTH // k.shape[2]) and seen is None:
            return torch.cat([*map(self.attend, q.split(most), k.split(most), v.split(most))])
        return self._attend(q, k, v, seen, lead, causal)

    def attend_gated(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, seen: Span, causal: Span | None = None
    ) -> Tensor:
        return self._attend(q, k, v, seen, 0, causal, gates)

    def attend_counted(self, q: Stream, k: Tensor, v: Tensor, log_counts: Tensor) -> Tensor:
        queries, sight = (
            q.scaled.unflatten(-1, k.shape[-2:]),
            Sight(None, None, log_counts.contiguous(), q.squares),
        )
        return attend(
            self, queries, k, v, sight, Reach(queries.shape[1], k.shape[1], 0, 0), epsilon=q.epsilon
        )

    def gated_delta(
        self, x: Tensor, rule: DeltaRule, memory: Memory | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        return gated_delta(self, x, rule, memory, lengths)

    def convolve(
        self, x: Tensor, weight: Weight, scale: Tensor | None = None, residual: Tensor | None = None,
        stride: int = 1,
    ) -> Tensor:  # fmt: skip
        x = x if scale is None else self._pixels(x, None, None, scale)
        y = convolution(x, weight.matrix, None, stride)
        return self._pixels(
            y, weight.bias, None if residual is None else residual.expand_as(y).contiguous(), None
        )

    def flow_step(
        self, x: Tensor, velocity: Tensor, target: Tensor, pull: Tensor, stride: Tensor
    ) -> tuple[Tensor, Tensor]:
        outs, width = (self.floats(*x.shape), self.empty(*x.shape)), x.shape[-1]
        inputs = (tensor.contiguous() for tensor in (x, velocity, target, pull, stride))
        sizes = (width, next_power_of_2(width), self.gpu.dependent_launch)
        self.launch(flow.flow_step, (pull.numel(),), *inputs, *outs, *sizes, num_warps=1)
        return outs

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, seen: Span | None, lead: int, causal: Span | None,
        gates: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        (starts, offset), (own_starts, own_offset) = seen or (None, k.shape[1]), causal or (None, 0)
        sight, reach = Sight(starts, own_starts), Reach(q.shape[1], offset, lead, own_offset)
        return attend(self, q, k, v, sight, reach, settled=starts is self._pass_starts, gates=gates)

    def _pixels(self, x: Tensor, *operands: Vector | None) -> Tensor:
        out, width = self.empty(*x.shape), x.shape[-1]
        count, columns = x.numel() // width, next_power_of_2(width)
        rows = cdiv(2048, columns)
        arguments = (x.contiguous(), out, *operands, count, width, rows, columns)
        self.launch(pixels.pixels, (cdiv(count, rows),), *arguments, launch_pdl=False)
        return out

    def _add(
        self, kind: str, residual: Tensor | None, x: Tensor | Stream, weight: Weight, scale: Vector,
        gate: Vector | None, epsilon: float,
    ) -> Stream:  # fmt: skip
        shape = (*_tokens(x), len(weight.matrix))
        buffers = Buffers(self.empty(*shape), residual=residual, out_values=self.floats(*shape))
        buffers = with_vectors(
            with_codes(self, buffers) if weight.codes_inputs else buffers, gate=gate, scale=scale
        )
        return _stream(project(self, kind, x, weight, buffers, out_epsilon=epsilon), epsilon)


def _tokens(x: Tensor | Stream) -> tuple[int, ...]:
    return (x.scaled if isinstance(x, Stream) else x).shape[:2]


def _cache_traits(cache: Tensor) -> dict[str, int]:
    return {"head_dim": cache.shape[-1], "cached": cache.shape[2:].numel(), "cache_stride": cache.stride(0)}


def _stream(buffers: Buffers, epsilon: float) -> Stream:
    values, codes, scales = buffers.out_values, buffers.out_codes, buffers.out_scales
    assert values is not None
    coded = None if codes is None or scales is None else Coded(codes, scales)
    return Stream(values, buffers.out, buffers.out_squares, epsilon, coded)
