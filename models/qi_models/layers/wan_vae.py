"""Wan2.2's VAE, under the tensor names of diffusers: the parts of both halves, and the encoder of one frame.

Its convolutions are causal in time, so on a first frame only each kernel's last slice meets anything but
padding, and the encoder is two-dimensional.
"""

import math
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat
from torch import Tensor

from qi_kernels.ops import Weight
from qi_models.files import Stored
from qi_models.robot import Count
from qi_models.weights import Loader, Shapes, with_biases

PATCH, REDUCTION, LATENTS, FRAMES_PER_LATENT = 2, 16, 48, 4
TOKEN_SIDE = 2
"""A video network's token is a square of latents."""
SPARE_CHANNELS = (0, 4)
"""The tensor cores take 16 channels, and not 12."""
CUBE, POINT = (3, 3, 3), (1, 1, 1)
PER_LATENT = Field(min_length=LATENTS, max_length=LATENTS)


class VaeConfig(Stored):
    base_dim: Count
    decoder_base_dim: Count | None = None
    dim_mult: tuple[Count, Count, Count, Count]
    num_res_blocks: Count
    temperal_downsample: tuple[bool, bool, bool]
    latents_mean: Annotated[list[FiniteFloat], PER_LATENT]
    latents_std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], PER_LATENT]
    is_residual: Literal[True]
    patch_size: Literal[2]

    @property
    def widths(self) -> list[int]:
        return [self.base_dim * factor for factor in (1, *self.dim_mult)]

    def statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.latents_mean, device=device), torch.tensor(self.latents_std, device=device)


def block_shapes(name: str, before: int, after: int) -> Shapes:
    kernels: Shapes = {f"{name}.conv1": (after, before, *CUBE), f"{name}.conv2": (after, after, *CUBE)}
    if before != after:
        kernels[f"{name}.conv_shortcut"] = (after, before, *POINT)
    return with_biases(kernels) | {
        f"{name}.norm1.gamma": (before, *POINT),
        f"{name}.norm2.gamma": (after, *POINT),
    }


def middle_shapes(name: str, width: int) -> Shapes:
    attention = f"{name}.attentions.0"
    return (
        with_biases(
            {f"{attention}.to_qkv": (3 * width, width, 1, 1), f"{attention}.proj": (width, width, 1, 1)}
        )
        | {f"{attention}.norm.gamma": (width, 1, 1)}
        | block_shapes(f"{name}.resnets.0", width, width)
        | block_shapes(f"{name}.resnets.1", width, width)
    )


def encoder_shapes(config: VaeConfig) -> Shapes:
    """Of the tensors that one frame needs."""
    last = config.widths[-1]
    kernels: Shapes = {
        "encoder.conv_in": (config.base_dim, 3 * PATCH**2, *CUBE),
        "encoder.conv_out": (2 * LATENTS, last, *CUBE),
        "quant_conv": (2 * LATENTS, 2 * LATENTS, *POINT),
    }
    shapes = middle_shapes("encoder.mid_block", last) | {"encoder.norm_out.gamma": (last, *POINT)}
    for level, (before, after) in enumerate(pairwise(config.widths)):
        name = f"encoder.down_blocks.{level}"
        for index in range(config.num_res_blocks):
            shapes |= block_shapes(f"{name}.resnets.{index}", after if index else before, after)
        if level < len(config.temperal_downsample):
            kernels[f"{name}.downsampler.resample.1"] = (after, after, 3, 3)
    return shapes | with_biases(kernels)


def vae_parameters(shapes: Shapes) -> int:
    """How many stay in memory."""
    sliced = [shape for name, shape in shapes.items() if name.startswith("encoder") and len(shape) == 5]
    dropped = sum(math.prod(shape) - math.prod(shape) // shape[2] for shape in sliced)
    return sum(map(math.prod, shapes.values())) - dropped


def read_kernel(load: Loader, name: str, video: bool = False) -> tuple[Tensor, Tensor]:
    kernel, bias = load.affine(name)
    return (kernel[:, :, -1] if kernel.ndim == 5 and not video else kernel).movedim(1, -1), bias


def convolution(load: Loader, name: str, video: bool = False) -> Weight:
    return load.ops.pack(*read_kernel(load, name, video))


class Block:
    def __init__(self, load: Loader, video: bool = False) -> None:
        self.ops, self.scales = load.ops, [load.floats(f"norm{n}.gamma").flatten() for n in (1, 2)]
        self.first, self.second = (convolution(load, f"conv{n}", video) for n in (1, 2))
        widens = len(self.scales[0]) != len(self.scales[1])
        self.shortcut = convolution(load, "conv_shortcut") if widens else None

    def __call__(self, x: Tensor) -> Tensor:
        residual = self.ops.convolve(x, self.shortcut) if self.shortcut else x
        hidden = self.ops.convolve(x, self.first, self.scales[0])
        return self.ops.convolve(hidden, self.second, self.scales[1], residual)


class Middle:
    """Two blocks, and between them attention within each frame."""

    def __init__(self, load: Loader, video: bool = False) -> None:
        self.ops, attention = load.ops, load / "attentions.0"
        self.before, self.after = (Block(load / "resnets" / index, video) for index in range(2))
        scale = attention.floats("norm.gamma").flatten()
        self.scale = scale * math.sqrt(len(scale))
        self.qkv, self.out = (convolution(attention, name) for name in ("to_qkv", "proj"))

    def __call__(self, x: Tensor) -> Tensor:
        x = self.before(x)
        normed = (F.normalize(x.float(), dim=-1) * self.scale).to(x.dtype)
        q, k, v = self.ops.convolve(normed, self.qkv).flatten(1, 2)[:, None].chunk(3, -1)
        # Its one head is too wide for the tiles of `Ops.attend`.
        mixed = F.scaled_dot_product_attention(q, k, v).reshape(x.shape)
        return self.after(self.ops.convolve(mixed, self.out, residual=x))


class Level(NamedTuple):
    blocks: list[Block]
    down: Weight | None
    average: Weight


class WanEncoder:
    def __init__(self, load: Loader, config: VaeConfig) -> None:
        self.ops, encoder = load.ops, load / "encoder"
        kernel, bias = read_kernel(encoder, "conv_in")
        self.entry = self.ops.pack(F.pad(kernel, SPARE_CHANNELS), bias)
        self.levels = [_level(encoder / "down_blocks" / index, config, index) for index in range(4)]
        self.middle = Middle(encoder / "mid_block")

        # The last convolution, the choice of the mean and its standardisation are one linear map.
        mean, std = config.statistics(self.ops.device)
        mixer, mixer_bias = (part[:LATENTS] for part in load.affine("quant_conv"))
        mixer = mixer.flatten(1) / std[:, None]
        kernel, bias = read_kernel(encoder, "conv_out")
        self.exit_scale = encoder.floats("norm_out.gamma").flatten()
        self.exit = self.ops.pack(torch.tensordot(mixer, kernel, 1), mixer @ bias + (mixer_bias - mean) / std)

    def __call__(self, patches: Tensor) -> Tensor:
        """From `to_patches` of an image in [-1, 1] to standardised latents, [batch, height, width, 48]."""
        ops = self.ops
        x = ops.convolve(patches, self.entry)
        for level in self.levels:
            average = ops.convolve(x, level.average, stride=2 if level.down else 1)
            for block in level.blocks:
                x = block(x)
            x = ops.convolve(x, level.down, residual=average, stride=2) if level.down else x + average
        return ops.convolve(self.middle(x), self.exit, self.exit_scale)


def to_patches(image: Tensor) -> Tensor:
    """[height, width, 3] to [1, height / 2, width / 2, 16]: the encoder's channels, then spare ones."""
    blocks = image.unflatten(1, (-1, PATCH)).unflatten(0, (-1, PATCH))
    return F.pad(blocks.permute(0, 2, 4, 3, 1).flatten(2)[None], SPARE_CHANNELS)


def to_tokens(latents: Tensor) -> Tensor:
    """[frames, height, width, 48] to [frames, tokens, 192], in the order in which a video head writes."""
    blocks = latents.unflatten(2, (-1, TOKEN_SIDE)).unflatten(1, (-1, TOKEN_SIDE))
    return blocks.transpose(2, 3).reshape(len(latents), -1, LATENTS * TOKEN_SIDE**2)


def to_latents(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """Undoes `to_tokens`, for frames of so many tokens down and across."""
    blocks = tokens.view(-1, rows, columns, TOKEN_SIDE, TOKEN_SIDE, LATENTS)
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _level(load: Loader, config: VaeConfig, index: int) -> Level:
    before, after = config.widths[index : index + 2]
    halves, device = index < len(config.temperal_downsample), load.ops.device
    side, frames = (2, 1 + config.temperal_downsample[index]) if halves else (1, 1)
    # The skip path lists its input by channel, frame, row and column, and averages equal runs of that list.
    run = before * frames * side**2 // after
    outputs = torch.arange(after * run, device=device).view(before, frames, side, side)[:, -1] // run
    average = (outputs.permute(1, 2, 0) == torch.arange(after, device=device)[:, None, None, None]) / run
    return Level(
        [Block(load / "resnets" / block) for block in range(config.num_res_blocks)],
        convolution(load, "downsampler.resample.1") if halves else None,
        load.ops.pack(average, torch.zeros(after, device=device)),
    )
