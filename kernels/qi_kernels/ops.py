"""Every operation's signature, and its plain torch reference.

Activations are [batch, tokens, width]. A bias, gate or scale is [width], or `Picked` where each row has its
own; those of one operation are all of the same sort.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.delta import DeltaRule, Memory, gated_delta
from qi_kernels.eight_bit import GROUP, Coded, encode, hadamard
from qi_kernels.frames import Canvas, resize

NORM_EPSILON = 1e-6
PIXEL_EPSILON = 1e-20
SMALLEST_NARROWED = 128
"""A matrix with a shorter side is an entry or an exit: it costs little, and its errors count in full."""
Activation = Literal["none", "gelu", "exact_gelu", "silu", "relu", "sigmoid"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": partial(F.gelu, approximate="tanh"),
    "exact_gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
}


class Picked(NamedTuple):
    """Row [b, t] uses `table[rows[b, t]]`. An operation's vectors share `rows`, an input of the call."""

    table: Tensor
    rows: Tensor


Vector = Tensor | Picked


def pick(table: Tensor, which: int | Tensor) -> Vector:
    return table[which] if isinstance(which, int) else Picked(table, which)


@dataclass(frozen=True)
class Weight:
    """A projection, in the order that `Ops.pack` chose: (x @ matrix.T) * scales + bias."""

    matrix: Tensor
    bias: Vector | None = None
    scales: Tensor | None = None
    """Present when the matrix is in 8 bits."""
    codes_inputs: bool = False
    """Its inputs are rounded to 8 bits too."""

    def at(self, which: int | Tensor) -> "Weight":
        """For a projection packed with a table of biases."""
        return replace(self, bias=pick(self.bias, which)) if isinstance(self.bias, Tensor) else self


class Stream(NamedTuple):
    """A residual stream, with its RMS norm ready for the next projection."""

    values: Tensor
    scaled: Tensor
    squares: Tensor | None = None
    """Sums of squares, in parts. When present, the next projection still has to divide by their root mean."""
    epsilon: float = NORM_EPSILON
    coded: Coded | None = None
    """`scaled` in 8 bits, if the kernel that made it could do that too."""


class Span(NamedTuple):
    """Where a pass's tokens stand: after `starts[request] + offset` earlier ones."""

    starts: Tensor
    offset: int = 0

    def first(self, batch: int) -> "Span":
        return Span(self.starts[:batch], self.offset)


class Ops:
    def __init__(self, device: torch.device, dtype: torch.dtype, code: torch.dtype | None = None) -> None:
        """`code` is the 8-bit type in which the products that `narrow` makes are computed."""
        self.device, self.dtype, self.code = device, dtype, code
        # fp8 keeps small values beside an outlier as they are, and a rotation would only blur them.
        self.rotation = hadamard().to(device, dtype) if code == torch.int8 else None

    def pack(self, matrix: Tensor, bias: Tensor | None = None, *, paired: int = 0) -> Weight:
        """`paired` is the size of output groups whose halves are combined: a rotary head, or gate and up."""
        return Weight(matrix.to(self.dtype).contiguous(), None if bias is None else bias.float().contiguous())

    def narrow(self, weight: Weight, codes_inputs: bool) -> Weight:
        """A packed projection in 8 bits, if these operations have a `code`."""
        depth = weight.matrix.shape[1]
        if self.code is None or min(weight.matrix.shape) < SMALLEST_NARROWED or depth % 16:
            return weight
        codes_inputs &= depth % GROUP == 0
        # Weights alone are widened before they are used, so they take the code that loses least.
        code, rotation = (self.code, self.rotation) if codes_inputs else (torch.int8, None)
        # A few rows at a time, because they pass through fp32.
        parts = [encode(rows, code, rotation) for rows in weight.matrix.split(2**22 // depth)]
        codes, scales = map(torch.cat, zip(*parts, strict=True))
        return Weight(codes, weight.bias, scales, codes_inputs)

    def new_cache(self, *shape: int) -> Tensor:
        """For keys and values, layer by layer along the first dimension."""
        return torch.zeros(shape, device=self.device, dtype=self.dtype)

    def patchify(self, frames: Tensor, count: int, canvas: Canvas, first: int = 0) -> Tensor:
        """Resize and pad `count` of each request's frames, from `first` on.

        Returns [batch * count, patches, patch_width], each patch in CHW order.
        """
        images = torch.stack(
            [resize(lane, first + index, canvas) for lane in frames for index in range(count)]
        )
        patches = F.unfold(images.permute(0, 3, 1, 2), canvas.patch, stride=canvas.patch).transpose(1, 2)
        return F.pad(patches, (0, canvas.patch_width - patches.shape[-1])).to(self.dtype).contiguous()

    def norm(self, values: Tensor, scale: Vector, epsilon: float = NORM_EPSILON) -> Stream:
        normed = F.rms_norm(values.float(), values.shape[-1:], eps=epsilon) * _values(scale)
        return Stream(values.to(self.dtype), normed.to(self.dtype))

    def linear(self, x: Tensor | Stream, weight: Weight, activation: Activation = "none") -> Tensor:
        inputs, scales = x.scaled if isinstance(x, Stream) else x, weight.scales
        if scales is not None and weight.codes_inputs:
            codes, row_scales = encode(inputs, weight.matrix.dtype, self.rotation)
            inputs, scales = codes.to(self.dtype), row_scales[..., None] * scales
        y = F.linear(inputs, weight.matrix.to(self.dtype)).float()
        if scales is not None:
            y = y * scales
        if weight.bias is not None:
            y = y + _values(weight.bias)
        return ACTIVATIONS[activation](y).to(self.dtype)

    def gated_linear(self, x: Stream, weight: Weight, activation: Activation = "gelu") -> Tensor:
        """The activation of the product's first half, times its second half."""
        gate, up = self.linear(x, weight).chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def add_linear(
        self,
        residual: Tensor | None,
        x: Tensor | Stream,
        weight: Weight,
        scale: Vector,
        gate: Vector | None = None,
        epsilon: float = NORM_EPSILON,
    ) -> Stream:
        """residual + gate * linear(x), and its norm under `scale`."""
        y = self.linear(x, weight)
        if gate is not None:
            y = y * _values(gate)
        return self.norm(y if residual is None else residual + y, scale, epsilon)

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
        """Project to query heads, keys and values, with RoPE. Returns [batch, tokens, heads, dim].

        `angles` is [2, positions, dim / 2], cosines then sines. Keys and then values go into `cache`, which
        is [batch, positions, 2 * key heads, dim]; there may be none. With `scales`, [heads + key heads, dim],
        each query and key first gets an RMS norm.
        """
        heads = self.linear(x, weight).unflatten(-1, (-1, cache.shape[-1]))
        (batch, tokens, count), key_heads = heads.shape[:3], cache.shape[2] // 2
        turned, values = heads.split([count - key_heads, key_heads], 2)
        if scales is not None:
            turned = F.rms_norm(turned.float(), turned.shape[-1:], eps=epsilon) * scales
        positions = span.starts[:, None] + span.offset + torch.arange(tokens, device=self.device)
        cos, sin = angles[:, positions, None]
        low, high = turned.chunk(2, -1)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(self.dtype)
        queries, keys = turned.split([count - 2 * key_heads, key_heads], 2)
        cache[torch.arange(batch, device=self.device)[:, None], positions] = torch.cat([keys, values], 2)
        return queries

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seen: Span | None = None,
        lead: int = 0,
        causal: Span | None = None,
    ) -> Tensor:
        """Attention over [batch, tokens, heads, dim], to all keys or to those before `seen`.

        The first `lead` queries do not see the keys of the other queries, which come last. With `causal`,
        where the queries stand, each also sees all keys up to its own. Both need `seen`.
        """
        mask = None
        if seen is not None:
            tokens = torch.arange(q.shape[1], device=self.device)
            limits = seen.starts[:, None] + seen.offset - (tokens < lead) * (len(tokens) - lead)
            if causal is not None:
                limits = limits.maximum(causal.starts[:, None] + causal.offset + tokens + 1)
            mask = (torch.arange(k.shape[1], device=self.device) < limits[..., None])[:, None]
            # What an earlier call left beyond the limit may be NaN, which a zero weight does not remove.
            k, v = (torch.where(mask[:, 0, -1, :, None, None], t, 0) for t in (k, v))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if q.is_cuda:  # With shared heads and a mask, torch would keep every score in memory.
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)

    def attend_gated(
        self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, seen: Span, causal: Span | None = None
    ) -> Tensor:
        return self.attend(q, k, v, seen, causal=causal) * gates

    def add_linear_centered(
        self,
        residual: Tensor | None,
        x: Tensor,
        weight: Weight,
        scale: Vector,
        gate: Vector | None = None,
        epsilon: float = NORM_EPSILON,
    ) -> Stream:
        """As `add_linear`, under a layer norm. A gate for each step rules out centring at load."""
        values = self.add_linear(residual, x, weight, scale, gate).values
        normed = F.layer_norm(values.float(), values.shape[-1:], eps=epsilon) * _values(scale)
        return Stream(values, normed.to(self.dtype))

    def normed_qkv(
        self, x: Tensor | Stream, weight: Weight, scales: Tensor, angles: Tensor | None, cache: Tensor
    ) -> Tensor:
        """Project to queries, if the weight has them, then keys and values. Returns the queries.

        Queries and keys get an RMS norm across all heads, their row of `scales`, and RoPE on neighbours.
        `angles` is [tokens, dim / 2, 2], a cosine beside its sine. `cache` is [batch, tokens, 2, heads, dim].
        """
        parts = self.linear(x, weight).unflatten(-1, (len(scales) + 1, -1))
        normed = F.rms_norm(parts[:, :, :-1].float(), parts.shape[-1:], eps=NORM_EPSILON) * scales
        normed = normed.unflatten(-1, cache.shape[-2:])
        if angles is not None:
            pairs = torch.view_as_complex(normed.unflatten(-1, (-1, 2)))
            normed = torch.view_as_real(pairs * torch.view_as_complex(angles[:, None, None])).flatten(-2)
        cache[:, :, 0], cache[:, :, 1] = normed[:, :, -1], parts[:, :, -1].unflatten(-1, cache.shape[-2:])
        return normed[:, :, :-1].flatten(2, 3).to(self.dtype).contiguous()

    def attend_counted(self, q: Stream, k: Tensor, v: Tensor, log_counts: Tensor) -> Tensor:
        """Attention to keys that each stand for a number of equal ones, which may be zero: [batch, keys].

        The queries are `q`'s norm, which spans all heads.
        """
        queries, k, v = (t.float().transpose(1, 2) for t in (q.scaled.unflatten(-1, k.shape[-2:]), k, v))
        mixed = F.scaled_dot_product_attention(queries, k, v, log_counts[:, None, None])
        return mixed.transpose(1, 2).flatten(2).to(self.dtype)

    def gated_delta(
        self, x: Tensor, rule: DeltaRule, memory: Memory | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Gated DeltaNet, from its joined projections to the input of its last.

        A row of `x` has the queries, keys, values and gates, each head's strength, each head's fade, and any
        padding. With `lengths`, `memory` is left as it is after so many tokens, and later rows mean nothing.
        Without, `x` is one more token after `memory`.
        """
        return gated_delta(x, rule, memory, lengths)

    def convolve(
        self,
        x: Tensor,
        weight: Weight,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
        stride: int = 1,
    ) -> Tensor:
        """residual + convolution, of [batch, height, width, channels] by [out, side, side, channels].

        With `scale`, each pixel first gets an RMS norm and SiLU. The odd pixel of zero padding comes last.
        Under [out, frames, side, side, channels] the batch is a video, and no frame sees a later one.
        """
        assert isinstance(weight.bias, Tensor)
        if scale is not None:
            x = F.silu(F.rms_norm(x, x.shape[-1:], scale.to(self.dtype), PIXEL_EPSILON))
        y = convolution(x, weight.matrix, weight.bias.to(self.dtype), stride)
        return y if residual is None else residual + y

    def flow_step(
        self, x: Tensor, velocity: Tensor, target: Tensor, pull: Tensor, stride: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pull each row toward `target`, then move it along `velocity`. Returns it in fp32, and rounded."""
        moved = x.lerp(target, pull).addcmul(stride, velocity)
        return moved, moved.to(self.dtype)


def convolution(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    padding, odd = divmod(kernel.shape[-2] - stride, 2)
    x, kernel = F.pad(x, (0, 0, 0, 1, 0, 1)) if odd else x, kernel.movedim(-1, 1)
    # By default cuDNN rounds fp32 to 10 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if kernel.ndim == 4:
            return F.conv2d(x.movedim(-1, 1), kernel, bias, stride, padding).movedim(1, -1)
        video = F.pad(x, (*[0] * 6, kernel.shape[2] - 1, 0))[None].movedim(-1, 1)
        return F.conv3d(video, kernel, bias, (1, stride, stride), (0, padding, padding))[0].movedim(0, -1)


def _values(vector: Vector) -> Tensor:
    return vector.table[vector.rows] if isinstance(vector, Picked) else vector
