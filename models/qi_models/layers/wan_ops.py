"""Wan's operations, in plain torch over `Ops`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Ops, Stream, Vector, Weight, _values

PIXEL_EPSILON = 1e-20


def add_linear_centered(
    self: Ops, residual: Tensor | None, x: Tensor, weight: Weight, scale: Vector, gate: Vector | None = None
) -> Stream:
    """As `add_linear`, under a layer norm. With a gate for each step, no weights can be centred at load."""
    values = self.add_linear(residual, x, weight, scale, gate).values
    normed = F.layer_norm(values.float(), values.shape[-1:], eps=NORM_EPSILON) * _values(scale)
    return Stream(values, normed.to(self.dtype))


def normed_qkv(
    self: Ops, x: Tensor | Stream, weight: Weight, scales: Tensor, angles: Tensor | None, cache: Tensor
) -> Tensor:
    """Project to queries, if the weight has them, then keys and values. Returns the queries.

    Queries and keys get an RMS norm across all heads under their row of `scales`, then RoPE on neighbours.
    `angles` is [tokens, dim / 2, 2], a cosine beside its sine. `cache` is [batch, tokens, 2, heads, dim].
    """
    parts = self.linear(x, weight).unflatten(-1, (len(scales) + 1, -1))
    normed = F.rms_norm(parts[:, :, :-1].float(), parts.shape[-1:], eps=NORM_EPSILON) * scales
    normed = normed.unflatten(-1, cache.shape[-2:])
    if angles is not None:
        pairs = torch.view_as_complex(normed.unflatten(-1, (-1, 2)))
        normed = torch.view_as_real(pairs * torch.view_as_complex(angles)[:, None, None]).flatten(-2)
    cache[:, :, 0], cache[:, :, 1] = normed[:, :, -1], parts[:, :, -1].unflatten(-1, cache.shape[-2:])
    return normed[:, :, :-1].flatten(2, 3).to(self.dtype).contiguous()


def attend_counted(self: Ops, q: Tensor, k: Tensor, v: Tensor, log_counts: Tensor) -> Tensor:
    """Attention to keys that each stand for a number of equal ones, which may be zero: [batch, keys].

    `q` is [batch, tokens, heads * dim], and first gets an RMS norm across all heads.
    """
    q = F.rms_norm(q.float(), q.shape[-1:], eps=NORM_EPSILON).unflatten(-1, k.shape[-2:])
    q, k, v = (t.float().transpose(1, 2) for t in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, log_counts[:, None, None])
    return mixed.transpose(1, 2).flatten(2).to(self.dtype)


def convolve(
    self: Ops,
    x: Tensor,
    weight: Weight,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    stride: int = 1,
) -> Tensor:
    """residual + convolution, of [batch, height, width, channels] by [out, side, side, channels].

    With `scale`, each pixel first gets an RMS norm and SiLU. The odd pixel of zero padding comes last.
    """
    assert isinstance(weight.bias, Tensor)
    if scale is not None:
        x = F.silu(F.rms_norm(x, x.shape[-1:], scale.to(self.dtype), PIXEL_EPSILON))
    padding, odd = divmod(weight.matrix.shape[1] - stride, 2)
    x = F.pad(x, (0, 0, 0, 1, 0, 1)) if odd else x
    image, kernel = (t.permute(0, 3, 1, 2) for t in (x, weight.matrix))
    # By default cuDNN rounds fp32 to 10 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        y = F.conv2d(image, kernel, weight.bias.to(self.dtype), stride, padding).permute(0, 2, 3, 1)
    return y if residual is None else residual + y
